"""The output directory of `predict`: each video's result is saved as it finishes, and reused."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path

import av
import msgspec
import xxhash

from vnpipe.console import escape_line, format_count, format_names
from vnpipe.detection.detector import Detector
from vnpipe.detection.results import Detection, Span
from vnpipe.detection.schemas import SavedResultSchema, SettingsSchema
from vnpipe.errors import ClipError, InputError
from vnpipe.pipeline.datasets.listing import get_natural_sort_key
from vnpipe.pipeline.datasets.names import normalize_case
from vnpipe.pipeline.limits import EXTRACTOR_REVISION
from vnpipe.pipeline.media.containers.image_sequences import list_frame_files
from vnpipe.reports.detections.files import (
    write_segment_clip,
    write_segments_csv,
    write_subtitles,
    write_videos_csv,
)
from vnpipe.reports.detections.frames import render_filmstrips, render_peak_frame
from vnpipe.reports.detections.report import ReportEntry, write_report
from vnpipe.reports.text.detections import get_rank_key
from vnpipe.stores.files import (
    PARTIAL_SUFFIX,
    acquire_exclusive_lock,
    compute_file_digest,
    write_text_atomically,
)

_RESULTS_DIRECTORY = ".results"
_MAX_STEM_BYTES = 220  # of 255, which leaves space for a counter, a start time and a suffix


def detect_into_directory(detector: Detector, paths: Sequence[Path]) -> list[Detection]:
    """Score the videos without an up-to-date saved result, and return the results of `paths`."""
    directory = detector.options.output_directory
    assert directory is not None
    results_directory = directory / _RESULTS_DIRECTORY
    if not results_directory.is_dir() and directory.exists() and any(directory.iterdir()):
        raise InputError(
            f"{escape_line(str(directory))} is not empty, and contains no results that `predict` "
            "can resume. Choose another --out."
        )
    with acquire_exclusive_lock(results_directory / "lock", str(directory)):
        output = _OutputDirectory(directory.resolve(), detector)
        # If `directory` is inside an input directory, the clips from `--cut` must not be scored.
        keys = {path: output.get_key(path) for path in paths if not output.has_video(path)}
        if not keys:
            raise InputError("The videos are inside the --out directory. Choose another --out.")
        stamps = {key: _read_stamp(path) for path, key in keys.items()}
        pending_paths = {
            key: path for path, key in keys.items() if not output.has_result(key, stamps[key])
        }
        if reused_count := len(stamps) - len(pending_paths):
            detector.options.console.print_message(
                f"Reusing the saved results of {format_count(reused_count, 'video')}."
            )
        try:
            detections = detector.detect_videos(list(pending_paths.values()))
            for key, detection in zip(pending_paths, detections, strict=True):
                output.save_result(key, stamps[key], detection)
        finally:
            output.write_summary({key: path for path, key in keys.items()})
    return [replace(output.results[key].detection, video=str(path)) for path, key in keys.items()]


@dataclass(frozen=True)
class _VideoResult:
    """One video's result. `SavedResultSchema` is its serialized form."""

    detection: Detection
    video_stamp: str
    output_stem: str = ""
    filmstrips: Sequence[str] = ()


class _OutputDirectory:
    """The results in a locked directory. A video's key is its path relative to that directory."""

    def __init__(self, directory: Path, detector: Detector) -> None:
        self._directory, self._options = directory, detector.options
        self._settings = _get_settings(detector)
        self.results: dict[str, _VideoResult] = {}
        for saved in _load_saved_results(directory / _RESULTS_DIRECTORY):
            if not saved.detection.error:  # a failure may be due to the settings
                self._check_settings(saved.settings)
            detection = Detection.from_schema(saved.detection)
            self.results[saved.relative_path] = _VideoResult(
                detection, saved.video_stamp, saved.output_stem, saved.filmstrips
            )
        self._used_stems = {normalize_case(result.output_stem) for result in self.results.values()}
        self._verified_keys: set[str] = set()
        for parent in directory, directory / _RESULTS_DIRECTORY:
            for partial_file in parent.glob(f"*{PARTIAL_SUFFIX}"):
                partial_file.unlink()  # left by a process that was killed

    def get_key(self, video: Path) -> str:
        return os.path.relpath(video.parent.resolve() / video.name, self._directory)

    def has_video(self, video: Path) -> bool:
        return video.parent.resolve() == self._directory

    def has_result(self, key: str, stamp: str) -> bool:
        """Return whether the video has a result with `stamp`, and all its output files exist."""
        result = self.results.get(key)
        if result is None or result.video_stamp != stamp:
            return False
        self._verified_keys.add(key)
        paths = self._list_files(result, with_clips=self._options.cut_segments)
        return not result.detection.error and all(path.exists() for path in paths)

    def save_result(self, key: str, stamp: str, detection: Detection) -> None:
        """Write one video's files. A failure is saved for `videos.csv`, and is never reused."""
        previous = self.results.get(key)
        result = _VideoResult(detection, stamp, previous.output_stem if previous else "")
        if previous and previous.video_stamp != stamp:
            saved_paths = self._get_result_path(key), self._get_peak_frame_path(key)
            for path in *self._list_files(previous, with_clips=True), *saved_paths:
                path.unlink(missing_ok=True)
        if not detection.error:
            stem = result.output_stem or self._allocate_stem(Path(key))
            filmstrips = render_filmstrips(detection, self._options.crop)
            result = replace(result, output_stem=stem, filmstrips=filmstrips)
            write_subtitles(self._directory / f"{stem}.vtt", detection.segments)
            if peak_frame := render_peak_frame(detection, self._options.crop):
                write_text_atomically(self._get_peak_frame_path(key), peak_frame)
        # This file marks the video as finished, so it is written last.
        saved = SavedResultSchema(
            key,
            detection.to_schema(),
            self._settings,
            stamp,
            result.output_stem,
            list(result.filmstrips),
        )
        write_text_atomically(self._get_result_path(key), json.dumps(msgspec.to_builtins(saved)))
        self.results[key] = result
        self._verified_keys.add(key)
        try:
            for segment in detection.segments if self._options.cut_segments else ():
                write_segment_clip(self._get_clip_path(result, segment), detection, segment)
        except (ClipError, av.FFmpegError, OSError) as error:
            reason = f"its segments can't be cut ({getattr(error, 'strerror', error)})"
            self.results[key] = replace(result, detection=replace(detection, error=reason))

    def write_summary(self, input_paths: Mapping[str, Path]) -> None:
        """Write the CSV files and the report, for all results and all `input_paths`, by key."""
        entries, stale_videos = {}, []
        for key in sorted(self.results.keys() | input_paths.keys(), key=get_natural_sort_key):
            video = Path(os.path.normpath(self._directory / key))
            if (result := self.results.get(key)) is None:
                result = _create_failure(str(input_paths[key]), "the command was interrupted")
            elif key not in self._verified_keys:
                stamp = _read_stamp(video)
                if not stamp and result.detection.score is None:
                    continue  # an unreadable video that was deleted
                if stamp not in ("", result.video_stamp):
                    stale_videos.append(name := result.detection.video)
                    result = _create_failure(name, "it changed after it was scored")
            peak_frame_path = self._get_peak_frame_path(key)
            entries[video] = ReportEntry(result.detection, result.filmstrips, peak_frame_path)
        if stale_videos:
            self._options.console.print_message(
                f"Omitting the scores of videos that changed: {format_names(stale_videos)}."
            )
        detections = {video: entry.detection for video, entry in entries.items()}
        ranking = sorted(detections, key=lambda video: get_rank_key(detections[video]))
        write_segments_csv(self._directory / "segments.csv", detections)
        write_videos_csv(
            self._directory / "videos.csv", {video: detections[video] for video in ranking}
        )
        write_report(
            self._directory, [entries[video] for video in ranking], self._settings.threshold
        )

    def _check_settings(self, saved_settings: SettingsSchema) -> None:
        if saved_settings == self._settings:
            return
        expected, actual = msgspec.to_builtins(self._settings), msgspec.to_builtins(saved_settings)
        changed_names = [name for name in expected if actual[name] != expected[name]]
        raise InputError(
            f"{escape_line(str(self._directory))} contains results of another "
            f"{' and '.join(changed_names)}. Choose another --out, or delete it."
        )

    def _allocate_stem(self, video: Path) -> str:
        """Return an unused stem for the output files: the video's, with a counter if needed."""
        video_stem = os.fsencode(video.stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
        candidates = chain([video_stem], (f"{counter}-{video_stem}" for counter in count(2)))
        stem = next(name for name in candidates if normalize_case(name) not in self._used_stems)
        self._used_stems.add(normalize_case(stem))
        return stem

    def _get_result_path(self, key: str) -> Path:
        digest = xxhash.xxh3_128_hexdigest(os.fsencode(key))
        return self._directory / _RESULTS_DIRECTORY / f"{digest}.json"

    def _get_peak_frame_path(self, key: str) -> Path:
        """Return a file apart from the result, so that only one page's frames are in memory."""
        return self._get_result_path(key).with_suffix(".frame")

    def _get_clip_path(self, result: _VideoResult, segment: Span) -> Path:
        return self._directory / f"{result.output_stem}-{segment.start:.1f}s.mp4"

    def _list_files(self, result: _VideoResult, *, with_clips: bool) -> list[Path]:
        segments = result.detection.segments if with_clips else []
        clip_paths = [self._get_clip_path(result, segment) for segment in segments]
        return [self._directory / f"{result.output_stem}.vtt", *clip_paths]


def _create_failure(video: str, reason: str) -> _VideoResult:
    return _VideoResult(Detection(video, None, error=reason), "")


def _get_settings(detector: Detector) -> SettingsSchema:
    run, options = detector.run, detector.options
    run_files = run.path / "run.json", run.get_fold_path(1), run.get_weights_path(1)
    return SettingsSchema(
        run_digests=list(map(compute_file_digest, run_files)),
        threshold=detector.threshold,
        crop=None if options.crop is None else tuple(options.crop),
        source_fps=None if options.source_fps is None else float(options.source_fps),
    )


def _read_stamp(video: Path) -> str:
    """Return a value that changes when the video or its decoding does; "" if it is missing.

    It includes the inode's change time, since `cp -p` and `rsync` preserve modification times.
    """
    try:
        stats = [path.stat() for path in list_frame_files(video) or [video]]
    except OSError:
        return ""
    values = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return xxhash.xxh3_128_hexdigest(repr((EXTRACTOR_REVISION, values)).encode())


def _load_saved_results(directory: Path) -> list[SavedResultSchema]:
    """Return the valid results in `directory`. The video of an invalid one is scored again."""
    results = []
    for path in directory.glob("*.json"):
        with suppress(OSError, ValueError, msgspec.ValidationError):
            result = msgspec.convert(json.loads(path.read_bytes()), SavedResultSchema)
            if os.sep not in result.output_stem:  # never write or delete outside the directory
                results.append(result)
    return results
