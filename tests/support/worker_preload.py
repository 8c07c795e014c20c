"""Imported by the fork server of `forked_workers`, so that each worker inherits the result."""

import gc

from vnpipe.pipeline.extraction.tasks import WorkerConfig, load_extractor, warm_up_worker
from vnpipe.pipeline.media.timing import scan  # noqa: F401
from vnpipe.stores.backends import s3  # noqa: F401
from vnpipe.stores.catalog.recipe import Recipe

warm_up_worker(WorkerConfig(Recipe(frames=2, size=32), ("flow",)))
load_extractor.cache_clear()
gc.freeze()  # a collection in a worker would copy every inherited page
