"""Whether transformed copies of clips are detected and grouped with their originals. Needs ffmpeg.

python -m benchmarks.training.planted_copies VIDEO_DIRECTORY
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import vnpipe
from vnpipe.models.data.examples import list_examples
from vnpipe.trainers.data.aligned_copies import find_aligned_copies
from vnpipe.trainers.data.duplicates import ClipSignatures, compute_group_ids

MAX_COPIES_PER_KIND = 15
# The crops keep a fraction {width} and {height} of each side; {x} and {y} position them.
TRANSFORMS = {
    "recoded": "-crf 32",
    "scaled": "-s 240x160",
    "trimmed": "-ss 0.6",
    "mirrored": "-vf hflip,scale=320:240",
    "center-cropped": "-vf crop=iw*{width}:ih*{width},scale=320:240",
    "cropped": "-vf crop=iw*{width}:ih*{height}:(iw-ow)*{x}:(ih-oh)*{y},scale=320:240",
}


def write_copies(videos: list[Path], directory: Path) -> dict[str, dict[str, str]]:
    """Write at most one copy of each video. Return each kind's original names by copy name."""
    rng, kinds = np.random.default_rng(0), list(TRANSFORMS)
    original_names: dict[str, dict[str, str]] = {kind: {} for kind in kinds}
    for count, index in enumerate(rng.permutation(len(videos))[: MAX_COPIES_PER_KIND * len(kinds)]):
        video, kind = videos[index], kinds[count % len(kinds)]
        (width, height), (x, y) = rng.uniform(0.8, 0.95, 2), rng.random(2)
        options = TRANSFORMS[kind].format(width=width, height=height, x=x, y=y).split()
        copy = directory / f"{video.stem}-{kind}.mp4"
        command = ["ffmpeg", "-v", "error", "-i", video, *options, "-preset", "veryfast", "-an"]
        subprocess.run([*command, copy], check=True)
        original_names[kind][copy.name] = video.name
    return original_names


with tempfile.TemporaryDirectory() as name:
    directory, paths = Path(name), Path(sys.argv[1]).absolute().rglob("*")
    videos = sorted(path for path in paths if path.suffix in {".avi", ".mp4"})
    for video in videos:
        (directory / video.name).symlink_to(video)
    original_names = write_copies(videos, directory)
    extraction = vnpipe.extract(
        directory, out=directory / "a.zarr", features="fingerprint", quiet=True
    )
    store = vnpipe.open_store(extraction.store)
    examples = dict(zip(store.clip_ids, list_examples([store]), strict=True))
    groups = dict(zip(examples, compute_group_ids(list(examples.values())), strict=True))
    signatures = ClipSignatures.from_examples([examples[video.name] for video in videos])
    for kind, names in original_names.items():
        copies = ClipSignatures.from_examples([examples[copy] for copy in names])
        detected_count = signatures.find_shared_clips(copies).sum()
        grouped_count = sum(groups[copy] == groups[original] for copy, original in names.items())
        print(f"{kind}: of {len(names)}, {detected_count} detected and {grouped_count} grouped")

print(f"Largest group: {np.bincount(list(groups.values())).max()}")
for first, second in find_aligned_copies(signatures.sampled_hashes):
    print(f"Originals that correlate as copies: {videos[first].name} {videos[second].name}")
