"""Opens the inputs of a merge, and writes the result to a new store or to one of them."""

import os
from collections.abc import Sequence

from vnpipe.console import Console, format_names
from vnpipe.stores.integrity.edits import require_no_edits
from vnpipe.stores.integrity.verification import Verification, verify_store
from vnpipe.stores.locations import Location, create_format
from vnpipe.stores.transfer.copying import report_skipped, write_selection
from vnpipe.stores.transfer.merging.clips import CatalogMerger
from vnpipe.stores.transfer.rewriting import rewrite_store
from vnpipe.stores.transfer.selection import StoreSelection
from vnpipe.stores.transfer.staging_directory import open_format
from vnpipe.stores.transfer.user_data import UserData


def run_merge(sources: Sequence[Location], target: Location, console: Console) -> Verification:
    """Merge `sources` into `target`, which may be one of them, and return its verification."""
    locations = {_identify_location(source): source for source in sources}
    is_in_place = locations.pop(_identify_location(target), None) is not None
    additions = list(map(_open_input, locations.values()))
    inputs = [
        StoreSelection.from_catalog(item.source, item.catalog).select_finished()
        for item in additions
    ]

    def plan_in_place(user_data: UserData) -> StoreSelection:
        additions.insert(0, user_data)
        own_content = StoreSelection.from_catalog(user_data.source, user_data.catalog)
        return _plan_merge([own_content, *inputs], additions, console)

    if is_in_place:
        rewrite_store(target, plan_in_place, console)
        result = verify_store(create_format(target), console)
    else:
        result = write_selection(
            _plan_merge(inputs, additions, console), additions[0], target, console
        )
    for user_data in additions:
        report_skipped(user_data, console)
    return result


def _identify_location(location: Location) -> str:
    return location if isinstance(location, str) else os.path.realpath(location)


def _open_input(location: Location) -> UserData:
    catalog = (store := open_format(location)).read_catalog()
    require_no_edits(store, catalog)
    return UserData(store, catalog)


def _plan_merge(
    inputs: Sequence[StoreSelection], additions: Sequence[UserData], console: Console
) -> StoreSelection:
    merger = CatalogMerger(inputs, console)
    merged = merger.merge_inputs()
    clips = merged.catalog.clips
    for selection, user_data, rows in zip(inputs, additions, merger.merged_rows, strict=True):
        if user_data is not additions[0]:
            user_data.skipped |= user_data.find_reserved_names(merged.catalog)
            clip_ids = [clips[row].clip_id for row in rows]
            additions[0].include_additions(
                user_data, dict(zip(clip_ids, selection.source_rows, strict=True))
            )
    if any(item.catalog.recipe.frames != merged.catalog.recipe.frames for item in inputs):
        console.print_message(
            "The frame counts differ, so each clip keeps its own length, as with --frames all."
        )
    if merger.shared_groups:
        console.report_warning(
            f"Different clips of several stores have the groups "
            f"{format_names(sorted(merger.shared_groups))}. Each name is now one group, which no "
            "split divides. If they are unrelated, rename them with `vnpipe annotations import`."
        )
    merged.report_sharing_warnings(console)
    return merged
