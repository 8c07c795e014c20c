"""The text output of `annotations import`."""

from typing import TYPE_CHECKING

from vnpipe.console import escape_line, format_count, format_names

if TYPE_CHECKING:
    from vnpipe.pipeline.annotations.importing import AnnotationImport


def format_annotation_import(store_name: str, result: AnnotationImport) -> str:
    title = f"{escape_line(store_name)}: read {format_count(result.rows, 'row')}"
    if not result.changed:
        return f"{title}, and changed nothing."
    clip_count = format_count(len(result.changed), "clip")
    lines = [f"{title}, and changed {clip_count}: {format_names(result.changed)}."]
    lines += [
        f"  {name}: {format_count(count, 'clip')}" for name, count in result.changed_fields.items()
    ]
    if result.added_ranges or result.removed_ranges:
        lines.append(
            f"  time ranges: {result.added_ranges:,} added, {result.removed_ranges:,} removed"
        )
    return "\n".join(lines)
