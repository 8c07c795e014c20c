"""Streams the selected clips' features to `.npy` files."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from vnpipe.console import Console
from vnpipe.errors import InputError
from vnpipe.execution.threads import map_rows
from vnpipe.stores.backends.base import require_free_space
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.catalog.catalog import Catalog
from vnpipe.stores.catalog.features.layout import FeatureLayout
from vnpipe.stores.catalog.features.specs import FeatureSpec
from vnpipe.stores.catalog.features.standard import build_standard_specs
from vnpipe.stores.catalog.records import NOT_COMPUTED
from vnpipe.stores.formats.base import read_steps, verify_feature
from vnpipe.stores.integrity.edits import require_no_edits
from vnpipe.stores.locations import STORE_SUFFIXES, Location
from vnpipe.stores.reader.derived import RGB_SOURCES, is_derived
from vnpipe.stores.transfer.npy.list_files import render_list_files
from vnpipe.stores.transfer.npy.names import assign_stems
from vnpipe.stores.transfer.npy.output_directory import open_output_directory
from vnpipe.stores.transfer.selection import CopyOptions, StoreSelection
from vnpipe.stores.transfer.staging_directory import open_format

_AUXILIARY_FEATURES = ("fingerprint", "timestamps")  # exported only by name


@dataclass(frozen=True)
class NpyExport:
    """The result of `copy` with `format="npy"`.

    Attributes:
        path: The directory.
        files: The path of each file, by feature and then by clip id.
        written: The number of `.npy` files that this call wrote. The others were up to date.
        list_files: The paths of the `.list` and `.csv` files.
        omitted: Why a clip has no file for some feature, by clip id.
    """

    path: Path
    files: dict[str, dict[str, Path]]
    written: int
    list_files: list[Path]
    omitted: dict[str, str]


@dataclass(frozen=True)
class _ClipArray:
    """One clip's feature as `Store.read` returns it, without the steps that are padding."""

    selection: StoreSelection
    row: int
    layout: FeatureLayout

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype = np.dtype(self.layout.dtype)
        return dtype if self.layout.spec.scale is None else np.result_type(dtype, np.float32)

    @property
    def size_bytes(self) -> int:
        return self.dtype.itemsize * int(np.prod(self.layout.shape))

    @property
    def content_id(self) -> str:
        digests, layout = self.selection.catalog.clips[self.row].digests, self.layout
        sources = [layout.name] if layout.name in digests else sorted(RGB_SOURCES)
        return (
            f"{'+'.join(digests[name] for name in sources)} {layout.signature} {layout.spec.scale}"
        )

    def iter_bytes(self) -> Iterator[bytes | memoryview]:
        """Yield the content of the `.npy` file, then verify the stored values' digest."""
        layout, header = self.layout, io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": self.dtype.str, "fortran_order": False, "shape": layout.shape}
        )
        yield header.getvalue()
        if layout.name in self.selection.catalog.clips[self.row].digests:
            blocks = self.selection.get_source(self.row, layout.name).iter_blocks(layout)
        else:
            blocks = self._iter_frames()
        for block in blocks:
            scale = layout.spec.scale
            yield (block if scale is None else block * np.float32(scale)).data

    def _iter_frames(self) -> Iterator[NDArray[Any]]:
        """Yield the first keyframe, and each later frame from its predecessor's difference."""
        selection, row, catalog = self.selection, self.row, self.selection.catalog
        keyframes, differences = (
            catalog.get_layout(name, catalog.clips[row]) for name in ("keyframes", "pseudo_flow")
        )
        source_row, digest = selection.source_rows[row], catalog.clips[row].digests["keyframes"]
        verify_feature(selection.source, keyframes, source_row, digest)
        frame = read_steps(selection.source, keyframes, source_row, 0, 1)[0]
        yield frame
        unpadded = replace(differences, step_count=self.layout.step_count - 1)
        for block in selection.get_source(row, "pseudo_flow").iter_blocks(unpadded):
            for difference in block:
                yield (frame := (frame - difference).astype(np.uint8))


def export_npy(source: Location, target: Path, options: CopyOptions, console: Console) -> NpyExport:
    """Write the finished clips that match `options`. Files that are up to date are kept."""
    if target.name.lower().endswith(STORE_SUFFIXES):
        raise InputError(f"--format npy writes a directory of files, and {target} names a store.")
    catalog = (store := open_format(source)).read_catalog()
    specs = _select_specs(catalog, options.features)
    stored_features = {*options.features, *specs}
    if "rgb" in specs and catalog.specs.keys() >= RGB_SOURCES:
        stored_features = (stored_features | RGB_SOURCES) - ({"rgb"} - catalog.specs.keys())
    options = replace(options, features=tuple(stored_features))
    selection = StoreSelection.from_catalog(store, catalog, options)
    require_no_edits(store, catalog)
    selection = selection.select_finished()
    replace(selection, catalog=replace(selection.catalog, specs=specs)).report_sharing_warnings(
        console
    )

    stems = assign_stems(clip.clip_id for clip in catalog.list_readable())  # whatever the filters
    clips = [clip.apply_annotations() for clip in selection.catalog.clips]
    omitted, root = dict(selection.catalog.omitted), target.absolute()
    arrays: dict[str, _ClipArray] = {}
    lists: dict[str, bytes] = {}
    files: dict[str, dict[str, Path]] = {name: {} for name in specs}
    for name, spec in specs.items():
        prefix, listed_files = f"{name}/" * (len(specs) > 1), []
        for row, clip in enumerate(clips):
            if name in clip.digests or is_derived(name, clip.digests):
                key = f"{prefix}{stems[clip.clip_id]}.npy"
                arrays[key] = _ClipArray(
                    selection, row, _get_unpadded_layout(selection.catalog, row, spec)
                )
                files[name][clip.clip_id] = path = root / key
                listed_files.append((path, clip))
            else:
                omitted[clip.clip_id] = f"{name}: {clip.feature_errors.get(name, NOT_COMPUTED)}"
        lists |= {prefix + key: data for key, data in render_list_files(listed_files).items()}
    written = _write_files(target, arrays, lists, console)
    return NpyExport(target, files, written, [root / key for key in lists], omitted)


def _select_specs(catalog: Catalog, names: tuple[str, ...]) -> dict[str, FeatureSpec]:
    specs = dict(catalog.specs)
    names = names or tuple(name for name in specs if name not in _AUXILIARY_FEATURES)
    if "rgb" in names and is_derived("rgb", specs):
        specs["rgb"] = build_standard_specs(catalog.recipe)["rgb"]
    return {name: spec for name, spec in specs.items() if name in names or not names}


def _get_unpadded_layout(catalog: Catalog, row: int, spec: FeatureSpec) -> FeatureLayout:
    clip = catalog.clips[row]
    if spec.name not in clip.digests:
        return FeatureLayout(spec, clip.length)
    layout = catalog.get_layout(spec.name, clip)
    return replace(layout, step_count=len(catalog.list_frame_bounds(layout, clip)))


def _write_files(
    target: Path, arrays: dict[str, _ClipArray], lists: dict[str, bytes], console: Console
) -> int:
    """Write the arrays and then the lists, and return the number of arrays that were written."""
    content_ids = {key: array.content_id for key, array in arrays.items()}
    content_ids |= {key: xxhash.xxh3_128_hexdigest(data) for key, data in lists.items()}
    with open_output_directory(target) as directory:
        outdated_keys = directory.list_outdated(content_ids)
        directory.delete_partial_files(outdated_keys)
        keys = [key for key in arrays if key in outdated_keys]
        require_free_space(DirectoryBackend(target), sum(arrays[key].size_bytes for key in keys))

        def write_array(index: int) -> None:
            array = arrays[key := keys[index]]
            with array.selection.report_corruption(array.row):
                directory.write_file(key, content_ids[key], array.iter_bytes())

        with map_rows(write_array, range(len(keys)), "Writing", console) as results:
            written = len(list(results))
        for key in outdated_keys.intersection(lists):
            directory.write_file(key, content_ids[key], [lists[key]])
    return written
