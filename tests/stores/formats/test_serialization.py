"""The serialized keys and array names, as literals: renaming a field must not change a file."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import vnpipe
from vnpipe import DamagedStoreError, InputError
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.catalog.serialization import decode_catalog, encode_catalog
from vnpipe.stores.files import encode_table_chunk
from vnpipe.stores.formats.hdf5 import Hdf5Writer
from vnpipe.stores.writer import write_catalog

RECIPE = {"frames": 4, "size": 16, "fit": "spread", "fps": 10, "flow": "dis"}
FORMAT_1_FEATURES = [
    "flow",
    "pseudo_flow",
    "envelope",
    "keyframes",
    "spectrogram",
    "rgb",
    "fingerprint",
]
SPEC = {
    "name": "sound",
    "dtype": "int16",
    "step_shape": [3],
    "timing": {"kind": "segments", "count": 0, "period_frames": 0},
    "dimensions": ["segment", "band"],
    "scale": 0.5,
    "encoding": "exact",
    "shows_people": True,
    "provenance": {"extractor": "mine:Sound", "config": {"bands": 3}, "revision": "abc"},
    "media": "audio",
}
TIMINGS = {
    "pairs": {"kind": "snippets", "frames": 2, "overlap": 1},
    "stills": {"kind": "samples", "count": 8, "period_frames": 256},
}
SPECS = {"sound": SPEC} | {
    name: SPEC | {"name": name, "timing": timing, "dimensions": []}
    for name, timing in TIMINGS.items()
}
FEATURES = list(SPECS)
ATTRIBUTES = {
    "format": "vnpipe",
    "format_version": 2,
    "recipe": RECIPE,
    "features": FEATURES,
    "feature_specs": SPECS,
    "dataset": "example",
    "credit": "Aktı",  # noqa: RUF001
    "licence": "MIT",
    "forbids_sharing": True,
    "versions": {"vnpipe": "0.2.0"},
    "digest": "7e6445734a43c1d5dfa5f8eef4423cf1",
}
COLUMNS = {
    "clip_id": "fight/é.mp4",
    "label": 1,
    "audio_label": 0,
    "visual_label": 1,
    "category": "kick",
    "group": "camera",
    "split": "test",
    "length": 3,
    "source_frames": 9,
    "frame_rate": 29.97,
    "frame_interval": 1e-05,
    "width": 64,
    "height": 48,
    "audio": "silent",
    "concealed_frames": 2,
    "skipped_packets": 5,
    "source_hash": "abc",
    "error": "timed out",
}
FORMAT_1_RECORD = {key: value for key, value in COLUMNS.items() if key != "category"} | {
    "source_stamp": "100@200",
    "digests": {name: f"{name} digest" for name in FORMAT_1_FEATURES},
    "sizes": dict.fromkeys(FORMAT_1_FEATURES, 7),
}
RECORD = COLUMNS | {
    "source_stamp": "100@200",
    "digests": {"sound": "sound digest", "pairs": "pairs digest"},
    "sizes": {"sound": 7, "pairs": 7},
    "step_counts": {"sound": 5},
    "padded_frames": {"sound": 4},
    "feature_errors": {"stills": "not computed"},
    "start_seconds": 1.5,
    "end_seconds": 2.5,
    "has_irregular_times": True,
    "revision": 2,
    "source_directory_hash": "def",
    "source_fps": 12.5,
    "margins": [0.125, 0.0],
    "is_external": True,
    "superseded": {"label": ["0badcafe"]},
}
DOCUMENT = ATTRIBUTES | {
    "clips": [RECORD],
    "tables": {"label/c.0": "123"},
    "source_fps": 12.5,
    "omitted": {"fight/bad.mp4": "no video stream"},
}
INVALID_SPEC_CHANGES = [
    {"name": "../outside"},
    {"name": "other"},
    {"dtype": "object"},
    {"step_shape": [2**40]},
    {"step_shape": [-1]},
    {"timing": {"kind": "snippets", "frames": 1, "overlap": 1}},
]
ARRAY_NAMES = {
    "catalog",
    "status",
    "sound_steps",
    *COLUMNS,
    *FEATURES,
    *(f"{name}_digest" for name in FEATURES),
}


def decode_document(**changes):
    text = json.dumps(DOCUMENT | changes)
    return decode_catalog("a.zarr", encode_table_chunk(np.array([text], object)))


def decode_format_1(clips, releases="0.2.0"):
    changes = {"features": FORMAT_1_FEATURES, "versions": {"vnpipe": releases}}
    return decode_document(format_version=1, feature_specs={}, clips=clips, **changes)


def read_document(path):
    return json.loads(str(zarr.open_group(path, mode="r")["catalog"][()]))


def test_a_zarr_store_has_these_keys_and_arrays():
    write_catalog(DirectoryBackend(Path("a.zarr")), catalog := decode_document())
    assert read_document("a.zarr") == DOCUMENT | {"tables": catalog.tables}
    root = zarr.open_group("a.zarr", mode="r")
    assert json.dumps(dict(root.attrs)) == json.dumps(ATTRIBUTES)  # also compares 10 with 10.0
    assert set(root.array_keys()) == ARRAY_NAMES
    assert {name: root[name][:].tolist()[0] for name in COLUMNS} == COLUMNS
    assert sorted(path.name for path in Path("a.zarr/catalog").iterdir()) == [
        "annotations",
        "annotations.spare",
        "c",
        "spare",
        "zarr.json",
    ]


def test_an_hdf5_store_has_these_keys_and_arrays():
    writer = Hdf5Writer(Path("a.h5"), decode_document())
    writer.write_tables()
    writer.close()
    with h5py.File("a.h5") as file:
        assert set(file) == {*ARRAY_NAMES, "catalog_annotations"}
        assert set(file.attrs) == {*ATTRIBUTES, "card"}
        assert json.loads(file.attrs["recipe"]) == RECIPE


def test_info_has_these_keys():
    write_catalog(DirectoryBackend(Path("a.zarr")), decode_document())
    info = vnpipe.open_store("a.zarr").info()
    count_keys = {"clips", "pending", "done", "partial", "failed", "damaged", "concealed_clips"}
    assert info.keys() == {
        *ATTRIBUTES,
        *count_keys,
        "labels",
        "audio",
        "arrays",
        "failures",
        "omitted",
    }
    assert info["labels"] == {"violent": 1, "non_violent": 0, "unlabelled": 0}
    assert info["audio"] == {"present": 0, "silent": 1, "absent": 0}
    assert info["arrays"]["sound"].keys() == {"shape", "dtype", "size_bytes", "clips"}
    assert info["failures"] == [{"clip_id": "fight/é.mp4", "reason": "timed out"}]


def test_a_recipe_converts_to_and_from_these_keys():
    assert Recipe.from_dict(RECIPE) == Recipe(4, 16, "spread", 10, "dis")
    assert Recipe.from_dict(RECIPE).to_dict() == RECIPE


def test_numpy_scalars_are_serialized_as_numbers():
    catalog = decode_document()
    catalog.recipe = Recipe(4, fps=np.float64(12.5))
    catalog.clips[0].frame_rate = np.float64(25)
    assert decode_catalog("a.zarr", encode_catalog(catalog)) == catalog


@pytest.mark.parametrize(
    ("releases", "expected_revision"), [("0.1.0", 0), ("0.1.0 0.2.0", 0), ("0.2.0", 1)]
)
def test_a_record_without_a_revision_gets_that_of_the_oldest_release(releases, expected_revision):
    clips = [FORMAT_1_RECORD | changes for changes in ({}, {"revision": 2}, {"revision": 0})]
    catalog = decode_format_1(clips, releases)
    assert [clip.revision for clip in catalog.clips] == [expected_revision, 2, 0]


def test_a_catalog_of_format_1_keeps_its_digest_when_it_is_migrated():
    write_catalog(DirectoryBackend(Path("a.zarr")), decode_format_1([FORMAT_1_RECORD]))
    info = vnpipe.open_store("a.zarr").info()
    # Release 0.2.0 computed this digest.
    assert (info["format_version"], info["digest"]) == (2, "46e7ae6768f977a30bf31d7fef1f6495")


@pytest.mark.parametrize(
    "changes",
    [
        {"clips": [RECORD | {"length": 5}]},
        {"clips": [RECORD | {"width": 2**40}]},
        {"clips": [RECORD | {"label": "1"}]},
        {"clips": [RECORD | {"label": 2}]},
        {"clips": [RECORD | {"sizes": {"sound": 7, "pairs": 10**30}}]},
        {"clips": [RECORD | {"step_counts": {}}]},
        {"clips": [RECORD | {"step_counts": {"sound": 2**40}}]},
        *({"feature_specs": SPECS | {"sound": SPEC | change}} for change in INVALID_SPEC_CHANGES),
        {
            "features": [*FEATURES, "label"],
            "feature_specs": SPECS | {"label": SPEC | {"name": "label"}},
        },
        {"clips": [RECORD | {"sizes": {}}]},
        {"clips": None},
        {"features": [*FEATURES, "../outside"]},
        {"tables": {"../outside": "123"}},
        {"recipe": RECIPE | {"unknown": 1}},
        {"credit": 1},
    ],
)
def test_a_catalog_with_an_invalid_value_is_rejected(changes):
    with pytest.raises(DamagedStoreError, match="not a valid catalog"):
        decode_document(**changes)


def test_a_newer_catalog_is_reported_as_newer_whatever_its_schema():
    with pytest.raises(InputError, match="format version 99"):
        decode_document(format_version=99, clips={}, recipe=None)
