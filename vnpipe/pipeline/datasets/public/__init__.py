"""The registry of public datasets. Each dataset has one module."""

from vnpipe.pipeline.datasets.public import (
    airtlab,
    hockey,
    mediaeval2015,
    movies,
    rlvs,
    rwf_2000,
    scfd,
    violent_flows,
)
from vnpipe.pipeline.datasets.public.long_videos import ubi_fights, ucf_crime, xd_violence
from vnpipe.pipeline.datasets.public_dataset import PublicDataset

_CLIP_MODULES = hockey, scfd, rlvs, movies, violent_flows, rwf_2000, airtlab, mediaeval2015
_LONG_VIDEO_MODULES = ucf_crime, xd_violence, ubi_fights

PUBLIC_DATASETS: dict[str, PublicDataset] = {
    module.DATASET.origin.dataset: module.DATASET for module in _CLIP_MODULES + _LONG_VIDEO_MODULES
}
