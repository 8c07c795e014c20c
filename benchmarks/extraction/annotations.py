"""Import and export of annotations, beside `info` on the same store. The clips are synthetic.

python -m benchmarks.extraction.annotations SCRATCH
"""

import sys
from copy import replace
from pathlib import Path

import vnpipe
from benchmarks.support.inputs import write_tiny_clips
from benchmarks.support.timing import VNPIPE, measure_command
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.writer import lock_store, write_catalog


def write_store(path, clip_count):
    """Extract one clip, and repeat its record and its files."""
    (source := path.with_suffix("")).mkdir(parents=True)
    write_tiny_clips(1, None, source)
    measure_command(*VNPIPE, "extract", source, "--out", path, "--size", 32)
    with lock_store(backend := DirectoryBackend(path)) as catalog:
        for row in range(1, clip_count):
            catalog.clips.append(replace(catalog.clips[0], clip_id=f"{row}.mp4"))
            for name in catalog.features:
                [first_key], [key] = (catalog.list_shard_keys(index, name) for index in (0, row))
                (path / key).hardlink_to(path / first_key)
        write_catalog(backend, catalog)


directory = Path(sys.argv[1])
for count in 2_000, 20_000:
    if not (store := directory / f"{count}.zarr").exists():
        write_store(store, count)
    clips, table = vnpipe.open_store(store).clips, directory / "labels.csv"
    print(f"{count:,} clips\n  info: {measure_command(*VNPIPE, 'info', store)}")
    for row_count in 1, count:
        rows = (f"{clip.clip_id},{int(clip.label != 1)}\n" for clip in clips[-row_count:])
        table.write_text("".join(["path,label\n", *rows]))
        measurement = measure_command(*VNPIPE, "annotations", "import", store, table)
        print(f"  import of {row_count:,} changed rows: {measurement}")
    export_path = directory / "export.csv"
    print(f"  export: {measure_command(*VNPIPE, 'annotations', 'export', store, export_path)}")
