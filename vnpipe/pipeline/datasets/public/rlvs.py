"""The Real Life Violence Situations dataset, whose labels are directory names."""

from vnpipe.pipeline.datasets.public_dataset import PublicDataset
from vnpipe.stores.catalog.catalog import Origin

DATASET = PublicDataset(
    Origin("rlvs", credit="Soliman et al., ICICIS 2019", licence="None stated"),
    title="Real Life Violence Situations",
    url="https://www.kaggle.com/datasets/mohamedmustafa/real-life-violence-situations-dataset",
    layout="Violence/V_<N>.mp4 and NonViolence/NV_<N>.mp4",
    signature=r"violence/v_\d+|nonviolence/nv_\d+",
    file_name=r"n?v_\d+",
)
