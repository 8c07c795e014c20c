"""Fast, verifiable video feature stores, and violence detectors trained from them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vnpipe.api.annotations import export_annotations, import_annotations
from vnpipe.api.detectors import load_detector
from vnpipe.api.runs import evaluate, export, predict, watch
from vnpipe.api.stores import datasets, extract, list_extractors, open_store, preview, verify
from vnpipe.api.training import audit, demo, experiment, torch_dataset, train
from vnpipe.api.transfer import copy, merge_stores
from vnpipe.errors import DamagedStoreError, InputError, VnpipeError

if TYPE_CHECKING:
    from vnpipe.pipeline.extractors.base import FeatureExtractor
    from vnpipe.stores.catalog.features.specs import FeatureSpec
    from vnpipe.stores.catalog.features.timing import Segments, Snippets

_MODULES_BY_NAME = {  # imported on first use, because `--help` does not need NumPy
    "FeatureExtractor": "vnpipe.pipeline.extractors.base",
    "FeatureSpec": "vnpipe.stores.catalog.features.specs",
    "Segments": "vnpipe.stores.catalog.features.timing",
    "Snippets": "vnpipe.stores.catalog.features.timing",
}

__all__ = [
    "DamagedStoreError",
    "FeatureExtractor",
    "FeatureSpec",
    "InputError",
    "Segments",
    "Snippets",
    "VnpipeError",
    "audit",
    "copy",
    "datasets",
    "demo",
    "evaluate",
    "experiment",
    "export",
    "export_annotations",
    "extract",
    "import_annotations",
    "list_extractors",
    "load_detector",
    "merge_stores",
    "open_store",
    "predict",
    "preview",
    "torch_dataset",
    "train",
    "verify",
    "watch",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'vnpipe' has no attribute {name!r}")
    return getattr(import_module(_MODULES_BY_NAME[name]), name)
