"""`predict`'s memory for a minute of synthetic video, and for an hour.

python -m benchmarks.detection.long_video RUN
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.support.synthetic import write_video
from benchmarks.support.timing import VNPIPE, measure_command

with tempfile.TemporaryDirectory() as directory:
    for title, seconds in ("A minute", 60), ("An hour", 3600):
        write_video(video := Path(directory, f"{seconds}.mp4"), 360, 288, 30, seconds)
        print(f"{title}: {measure_command(*VNPIPE, 'predict', sys.argv[1], video)}")
