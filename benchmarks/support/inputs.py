"""The input directories of `benchmarks.commands`, each generated once. Needs ffmpeg."""

import shutil
import subprocess
from functools import partial

from benchmarks.support.synthetic import write_video

H264 = "-c:v libx264 -preset veryfast -crf 20 -pix_fmt yuv420p"


def run_ffmpeg(sources, options, target):
    inputs = [
        argument
        for prepare_input in sources
        for argument in ("-stream_loop", "-1", "-i", prepare_input)
    ]
    subprocess.run(["ffmpeg", "-v", "error", *inputs, *options.split(), target], check=True)


def sample_videos(directory, count):
    """Return `count` evenly spaced videos, so that every class is included."""
    videos = sorted(path for path in directory.rglob("*") if path.suffix in (".avi", ".mp4"))
    return videos[:: max(1, len(videos) // count)][:count]


def copy_hockey_clips(count, data, directory):
    for video in sample_videos(data / "hockey", count):
        (
            class_directory := directory / ("fight" if video.name.startswith("fi") else "normal")
        ).mkdir(exist_ok=True)
        shutil.copy(video, class_directory)


def write_upscaled_clips(size, data, directory):
    """RLVS clips with grain added, since upscaling alone is unrealistically cheap to decode."""
    for index, video in enumerate(sample_videos(data / "rlvs", 10)):
        options = f"-vf scale={size},noise=alls=4:allf=t -frames:v 100 -an {H264}"
        run_ffmpeg([video], options, directory / f"{index}.mp4")


def write_long_clips(data, directory):
    for index, video in enumerate(sample_videos(data / "hockey", 4)):
        run_ffmpeg([video], f"-frames:v 900 -an {H264}", directory / f"{index}.mp4")


def write_audio_heavy_clips(data, directory):
    """Hockey clips slowed to two frames a second, with 20 s of six-channel audio."""
    recordings = sorted((data / "esc10").rglob("*.ogg"))
    for index, video in enumerate(sample_videos(data / "hockey", 24)):
        options = f"-map 0:v -map 1:a -vf setpts=12.5*PTS -r 2 -t 20 -ac 6 -ar 44100 {H264}"
        run_ffmpeg([video, recordings[index]], options, directory / f"{index}.mp4")


def write_tiny_clips(count, _data, directory):
    """Synthetic: one clip of twelve 64x64 frames, many times."""
    write_video(directory / "0.mp4", 64, 64, 12)
    for index in range(1, count):
        shutil.copy(directory / "0.mp4", directory / f"{index}.mp4")


GENERATORS = {
    "ten": partial(copy_hockey_clips, 10),
    "sixty": partial(copy_hockey_clips, 60),
    "720p": partial(write_upscaled_clips, "1280:720"),
    "1080p": partial(write_upscaled_clips, "1920:1080"),
    "long": write_long_clips,
    "audio-heavy": write_audio_heavy_clips,
    "20000": partial(write_tiny_clips, 20_000),
}


def prepare_input(name, data, scratch):
    if name not in GENERATORS:
        return data / name
    if not (directory := scratch / name).exists():
        shutil.rmtree(partial_directory := scratch / "draft", ignore_errors=True)
        partial_directory.mkdir()
        GENERATORS[name](data, partial_directory)
        partial_directory.rename(directory)
    return directory
