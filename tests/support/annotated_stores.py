"""Small stores, and spreadsheets to import into them."""

from pathlib import Path

from synthetic_videos import extract_and_open, make_panning_frames, write_video

import vnpipe

STORE = "a.zarr"


def extract_keyframes(source, out=STORE, **options):
    return extract_and_open(source, out, features="keyframes", **options)


def write_long_videos(*names):
    """Write videos of 10 s at 5 fps."""
    for seed, name in enumerate(names):
        write_video(name, make_panning_frames(50, seed=seed), rate=5)


def write_table(text, name="changes.csv"):
    Path(name).write_text(text)
    return name


def import_text(text, store=STORE, **options):
    return vnpipe.import_annotations(store, write_table(text), **options)


def read_field(name="label", store=STORE):
    return {clip.clip_id: getattr(clip, name) for clip in vnpipe.open_store(store).clips}


def read_span_labels(store=STORE, index=0):
    """Return the label of each second of one clip."""
    clip = vnpipe.open_store(store).clips[index]
    return [clip.get_span_label(second, second + 1) for second in range(10)]
