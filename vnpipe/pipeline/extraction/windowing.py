"""Converts a dataset of annotated long videos to a dataset of labeled windows."""

from dataclasses import replace
from functools import partial

from vnpipe.console import Console, format_count, format_names
from vnpipe.errors import ClipError
from vnpipe.execution import child_processes
from vnpipe.pipeline.datasets.clips import Clip, Dataset
from vnpipe.pipeline.datasets.windows import WindowedVideo, cut_video
from vnpipe.pipeline.extraction.options import ExtractOptions
from vnpipe.stores.catalog.annotations import UNKNOWN

_DEFAULT_WINDOW_SECONDS = 2.0


def cut_into_windows(dataset: Dataset, options: ExtractOptions, console: Console) -> Dataset:
    """Return the windows of `dataset`, which must be a result of `group_by_video`."""
    window_seconds = options.window_seconds or _DEFAULT_WINDOW_SECONDS
    videos = dataset.clips
    worker_count = options.to_executor_options().count_local_workers(len(videos))
    with child_processes.start_child_processes(worker_count) as executor:
        results = executor.run_tasks(
            partial(_scan_and_cut_video, window_seconds, options.source_fps),
            videos,
            timeout_seconds=options.get_timeout_seconds(),
        )
        results_by_video = dict(console.track_progress(results, len(videos), "Cutting", "videos"))
    windowed_videos = [
        # An unreadable video remains one clip, so that probing records its error.
        WindowedVideo([replace(video, temporal_annotations=None)])
        if isinstance(result := results_by_video[video], ClipError)
        else result
        for video in videos
    ]
    clips = [clip for video in windowed_videos for clip in video.clips]
    # If only a public dataset's test videos are annotated, its official split is unusable.
    has_violent_training_clip = any(clip.label == 1 and clip.split == "train" for clip in clips)
    if dataset.is_public and not has_violent_training_clip:
        clips = [
            replace(clip, split="") if clip.split in ("train", "test") else clip for clip in clips
        ]
    _report_windows(windowed_videos, window_seconds, console)
    return replace(dataset, clips=clips, notes=[], has_long_videos=False)


def _scan_and_cut_video(
    window_seconds: float, source_fps: float | None, video: Clip
) -> WindowedVideo:
    from vnpipe.pipeline.media.timing.scan import scan_timeline

    return cut_video(video, scan_timeline(video.path, default_fps=source_fps), window_seconds)


def _report_windows(videos: list[WindowedVideo], window_seconds: float, console: Console) -> None:
    windows = [
        clip for video in videos for clip in video.clips if clip.time_range and not clip.error
    ]
    console.print_message(
        f"Cut them into {format_count(len(windows), 'window')} of up to {window_seconds:g} s."
    )
    if dropped_seconds := sum(video.dropped_seconds for video in videos):
        console.print_message(
            f"Dropping {dropped_seconds:,.2f} s in remainders shorter than half a window."
        )
    if unlabeled_ids := [clip.clip_id for clip in windows if clip.label == UNKNOWN]:
        console.print_message(
            f"No label for {format_count(len(unlabeled_ids), 'window')}: "
            f"{format_names(unlabeled_ids)}."
        )
    if locations := [location for video in videos for location in video.overrun_locations]:
        console.print_message(f"These ranges end after their video: {format_names(locations)}.")
