"""Redirecting the standard input of the test process."""

import os
from contextlib import contextmanager


@contextmanager
def replace_stdin(descriptor):
    original = os.dup(0)
    os.dup2(descriptor, 0)
    try:
        yield
    finally:
        os.dup2(original, 0)
        os.close(original)
