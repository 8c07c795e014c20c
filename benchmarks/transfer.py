"""Time `add_feature`, `merge` and `copy --format npy` on a copy of a store, beside `copy`.

python -m benchmarks.transfer STORE
python -m benchmarks.transfer CLIP_COUNT    # a synthetic store of 16 x 2 x 16 x 16 values each
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import vnpipe
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.catalog.catalog import Catalog, Origin
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.features.standard import build_standard_specs
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.catalog.records import ClipRecord
from vnpipe.stores.formats.shards import write_blocks
from vnpipe.stores.writer import write_catalog


def write_synthetic_store(path: Path, clip_count: int) -> Path:
    recipe, backend = Recipe(frames=17, size=16), DirectoryBackend(path)
    layout = FeatureLayout.from_recipe(build_standard_specs(recipe)["flow"], recipe)
    catalog = Catalog(recipe, {"flow": layout.spec}, Origin("synthetic"))
    generator = np.random.default_rng(0)
    for row in range(clip_count):
        clip = ClipRecord(f"{row}.mp4", row % 2, length=17, source_hash=str(row))
        values = generator.integers(-8, 8, layout.shape)
        clip.record_features({"flow": write_blocks(backend, layout, row, [values])})
        catalog.clips.append(clip)
    write_catalog(backend, catalog)
    return path


def add_motion(path: Path) -> None:
    store = vnpipe.open_store(path)
    store.add_feature("motion", lambda index: store.read("flow", index).mean((2, 3)), quiet=True)


def measure_operations(source: Path, directory: Path) -> None:
    own, sent = directory / "own.zarr", directory / "sent.zarr.zip"
    operations = {
        "copy to a directory": partial(vnpipe.copy, source, own, quiet=True),
        "copy to a zip": partial(vnpipe.copy, own, sent, quiet=True),
        "add_feature in the zip": partial(add_motion, sent),
        "merge in place": partial(vnpipe.merge_stores, [own, sent], out=own, quiet=True),
        "npy": partial(
            vnpipe.copy, own, directory / "npy", features="motion", format="npy", quiet=True
        ),
    }
    for name, operation in operations.items():
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        operation()
        seconds, cpu_seconds = (
            time.perf_counter() - start_time,
            time.process_time() - start_cpu_time,
        )
        print(f"{name}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU time", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory_name:
        root, store_path = Path(directory_name), Path(sys.argv[1])
        if sys.argv[1].isdecimal():
            store_path = write_synthetic_store(root / "synthetic.zarr", int(sys.argv[1]))
        measure_operations(store_path, root)
