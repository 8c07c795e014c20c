"""Matplotlib's `Figure`, imported regardless of `MPLBACKEND`.

A notebook exports a backend that this environment may lack, which makes the import raise.
Figures are saved as SVG, which needs no backend.
"""

import os
import sys
from contextlib import suppress

_backend = None if "matplotlib" in sys.modules else os.environ.pop("MPLBACKEND", None)
try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
finally:
    if _backend is not None:
        os.environ["MPLBACKEND"] = _backend

if _backend:  # restore it for the caller's plots
    with suppress(ValueError):
        matplotlib.rcParams["backend"] = _backend

__all__ = ["Axes", "Figure"]
