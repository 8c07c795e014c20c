"""The environment variables that keep Ray on loopback and stop it from contacting other hosts."""

import os
import secrets
import site
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from vnpipe.execution.child_processes import SINGLE_THREAD_ENVIRONMENT
from vnpipe.execution.ray_backend.directories import create_ray_directory

NO_TELEMETRY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_EMBEDDED_ENVIRONMENT = {
    **NO_TELEMETRY_ENVIRONMENT,
    **SINGLE_THREAD_ENVIRONMENT,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only; on Linux too, despite its name
    "RAY_task_oom_retries": "0",
    "RAY_worker_niceness": "0",  # with the default, any other job would starve the workers
    # On one machine, a daemon that responds slowly is busy, not lost.
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_health_check_failure_threshold": "1000",
    "RAY_worker_register_timeout_seconds": "600",
}


@contextmanager
def configure_isolated_ray() -> Iterator[str]:
    """Make a Ray that is started inside the block listen on loopback and contact no other host.

    Yields a directory for Ray's files. It is also the daemons' HOME, because only a cluster config
    there stops Ray from querying cloud metadata addresses.
    """
    with create_ray_directory() as directory:
        Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
        with patch_environment(NO_TELEMETRY_ENVIRONMENT):
            from ray._private import ray_constants
            from ray._raylet import AuthenticationTokenLoader

        variables = _EMBEDDED_ENVIRONMENT | {
            "RAY_AUTH_TOKEN": secrets.token_hex(32),  # other users share the loopback interface
            "HOME": directory,
            "PYTHONUSERBASE": site.getuserbase(),  # `pip install --user` would follow HOME
        }
        # Ray reads the loopback variable once, on import, which the caller may have done already.
        was_cluster_enabled = ray_constants.ENABLE_RAY_CLUSTER
        ray_constants.ENABLE_RAY_CLUSTER = False
        try:
            with patch_environment(variables):
                AuthenticationTokenLoader.instance().reset_cache()
                yield directory
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = was_cluster_enabled
            AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def patch_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables`. On exit, restore the whole environment, which undoes Ray's changes too."""
    original = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
