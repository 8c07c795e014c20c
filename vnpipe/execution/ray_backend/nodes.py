"""Verifying, before any task runs, that each node has the driver's installation and files."""

import pickle
from collections.abc import Callable, Mapping
from pathlib import Path

import xxhash

from vnpipe.errors import VnpipeError
from vnpipe.execution.process.library_versions import get_library_versions

type NodeCheck = Callable[[], object]  # must return the same value on a node as on the driver

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_RESPONSE_TIMEOUT_SECONDS = 120


def list_node_resources() -> list[dict[str, float]]:
    """Return the resources, such as "CPU" and "GPU", of each live node."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def describe_installation() -> str:
    """Return a hash of vnpipe's source, and the library versions that stored values depend on."""
    paths = sorted(_PACKAGE_DIRECTORY.rglob("*.py"))
    source_hash = xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in paths))
    return " ".join([source_hash, *get_library_versions(["av", "opencv"]).values()])


def check_nodes(checks: Mapping[str, NodeCheck]) -> None:
    """Run `checks` on every node, and raise `VnpipeError` for the first node that fails one.

    Each key describes the failure, and completes the sentence "The node NAME ...".
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    checks = {"has a different version of vnpipe, PyAV or OpenCV": describe_installation, **checks}
    expectations = {failure: (pickle.dumps(check), check()) for failure, check in checks.items()}

    def find_first_failure() -> str | None:  # nested, so that it runs on a node without vnpipe
        for failure, (pickled_check, expected) in expectations.items():
            try:
                if pickle.loads(pickled_check)() != expected:
                    return failure
            except Exception:
                return failure
        return None

    remote_function = ray.remote(num_cpus=0, max_retries=0)(find_first_failure)
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    references = [
        remote_function.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote()
        for node in nodes
    ]
    for node, reference in zip(nodes, references, strict=True):
        try:
            node_failure = ray.get(reference, timeout=_RESPONSE_TIMEOUT_SECONDS)
        except ray.exceptions.RayError:
            node_failure = "does not respond"
        if node_failure:
            name = "{NodeManagerHostname} ({NodeManagerAddress}, {NodeID:.8})".format(**node)
            raise VnpipeError(
                f"The node {name} {node_failure}.\n"
                "Every node needs the same installation, and the same files at the same paths."
            )
