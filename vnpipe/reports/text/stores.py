"""Formats the results of the store commands as text."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from vnpipe.console import escape_line, format_count, format_names, format_size
from vnpipe.reports.text import format_count_list, format_fields

if TYPE_CHECKING:
    from vnpipe.pipeline.datasets.public_dataset import PublicDataset
    from vnpipe.pipeline.extraction.job import Extraction
    from vnpipe.pipeline.extractors.registry import ExtractorSummary
    from vnpipe.stores.integrity.verification import Verification
    from vnpipe.stores.transfer.npy.command import NpyExport

_MAX_LISTED_FAILURES = 20


def format_extraction(result: Extraction) -> str:
    notices = [
        f"{format_count(len(clip_ids), 'clip')}: {notice} ({format_names(clip_ids)})"
        for notice, clip_ids in result.notices.items()
    ]
    speed_line = (
        f"Extracted {format_count(result.extracted, 'clip')} in {result.seconds:,.1f} s: "
        f"{result.extracted / result.seconds:,.1f} clips/s, "
        f"{result.frames / result.seconds:,.0f} frames/s."
    )
    totals = format_count(result.clips, "clip") + f", {len(result.failures):,} failed"
    if result.relabelled:
        totals += f", {result.relabelled:,} relabelled"
    if result.pruned:
        totals += f", {result.pruned:,} pruned"
    no_work_line = "No clip was extracted." if result.failures else "Nothing new to extract."
    return _join_lines(
        [
            *notices,
            *_format_failures("Failed", result.failures, str(result.store)),
            f"{result.store}: {totals}, {format_size(result.size_bytes)}.",
            speed_line if result.extracted else no_work_line,
        ]
    )


def _join_lines(lines: Iterable[str]) -> str:
    """Join `lines`, escaping the newlines that clip ids and error messages may contain."""
    return "\n".join(map(escape_line, lines))


def _format_failures(title: str, reasons: Mapping[str, str], store: str) -> list[str]:
    """Return a line for each clip in `reasons`, truncated to `_MAX_LISTED_FAILURES`."""
    lines = [f"{title}: {clip_id}: {reason}" for clip_id, reason in reasons.items()]
    if len(lines) > _MAX_LISTED_FAILURES:
        lines[_MAX_LISTED_FAILURES:] = [f"`vnpipe info {store}` lists all failures."]
    return lines


def format_datasets(public_datasets: Iterable[PublicDataset]) -> str:
    return "\n\n".join(
        format_fields(
            f"{dataset.origin.dataset}: {dataset.title}",
            {
                "url": dataset.url,
                "layout": dataset.layout,
                "credit": dataset.origin.credit,
                "licence": dataset.origin.licence,
            },
        )
        for dataset in public_datasets
    )


def format_extractors(summaries: Iterable[ExtractorSummary]) -> str:
    table = format_fields("Features", {item.name: item.description for item in summaries})
    return (
        f"{table}\n\n--features also takes a hub or timm encoder as owner/model, a model's "
        "directory,\nor your own extractor as pkg.module:name."
    )


def format_store_fields(info: Mapping[str, Any]) -> dict[str, str]:
    """Return display values by field name, from the result of `Store.info`."""
    from vnpipe.stores.catalog.recipe import Recipe

    concealed_count, readable_count = info["concealed_clips"], sum(info["labels"].values())
    fields = {
        "clips": format_count_list(
            {state: info[state] for state in ("done", "partial", "pending", "failed")}
        ),
        "damaged": format_count(info["damaged"], "clip") if info["damaged"] else "",
        "labels": format_count_list(info["labels"]),
        "audio": format_count_list(info["audio"]),
        "concealed": f"{format_count(concealed_count, 'clip')} with decoding errors"
        if concealed_count
        else "",
        "recipe": str(Recipe.from_dict(info["recipe"])),
        "credit": info["credit"],
        "licence": info["licence"],
        "digest": info["digest"],
    }
    for name, array in info["arrays"].items():
        text = f"{array['dtype']} {tuple(array['shape'])}, {format_size(array['size_bytes'])}"
        if array["clips"] > info["done"] or array["clips"] < readable_count:
            text += f", in {format_count(array['clips'], 'clip')}"
        fields[f"feature {name}" if name in fields else name] = text
    return fields


def format_store_info(store: str, info: Mapping[str, Any]) -> str:
    fields = {name: escape_line(value) for name, value in format_store_fields(info).items()}
    failures = [
        escape_line(f"{title}: {failure['clip_id']}: {failure['reason']}")
        for key, title in (("failures", "Failed"), ("omitted", "Not copied"))
        for failure in info[key]
    ]
    title = escape_line(f"{store} ({info['dataset']})")
    return "\n".join([format_fields(title, fields), *failures])


def format_npy_export(store: str, result: NpyExport) -> str:
    lines = _format_failures("Not copied", result.omitted, store)
    lines += [
        f"{result.path}: {name} of {format_count(len(paths), 'clip')}."
        for name, paths in result.files.items()
    ]
    list_names = list(dict.fromkeys(path.name for path in result.list_files))
    return _join_lines([*lines, f"List files: {format_names(list_names, 10)}"])


def format_verification(store: str, result: Verification) -> str:
    from vnpipe.stores.integrity.edits import describe_edits

    lines = _format_failures("Not copied", result.omitted, store)
    lines += [f"Damaged: {feature.clip_id}: {feature.problem}" for feature in result.damaged]
    lines += [f"Damaged: {key}" for key in result.damaged_tables]
    lines += [
        f"Edited: {edit.clip_id}: {edit.field} {edit.recorded!r} -> {edit.edited!r}"
        for edit in result.edits
    ]
    if result.unfinished:
        lines.append(f"Not finished: {format_names(result.unfinished, _MAX_LISTED_FAILURES)}")
    counts = {
        "damaged": len({feature.clip_id for feature in result.damaged}),
        "unfinished": len(result.unfinished),
        "failed at extraction": result.failed,
    }
    problem_summary = f", {format_count_list(counts)}" if any(counts.values()) else ""
    lines.append(f"{store}: {format_count(result.intact, 'clip')} intact{problem_summary}.")
    if result.ok:
        lines.append(f"Digest: {result.digest}")
    elif result.write_error:
        lines.append(f"The damage could not be marked. {result.write_error}")
    elif result.damaged_tables:
        lines.append("The tables were rewritten from the store's catalog.")
    if result.edits:
        lines.append(describe_edits(store, result.edits))
    if result.damaged or result.unfinished or (result.damaged_tables and result.write_error):
        lines.append("Run its `extract` or `copy` again to repair and finish it.")
    return _join_lines(lines)
