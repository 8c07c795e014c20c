"""The Movies Fights dataset, whose labels are directory names."""

from vnpipe.pipeline.datasets.public_dataset import PublicDataset
from vnpipe.stores.catalog.catalog import Origin

DATASET = PublicDataset(
    Origin(
        "movies",
        credit="Bermejo Nievas, Déniz Suárez, Bueno García and Sukthankar, CAIP 2011",
        licence="None stated",
    ),
    title="Movies Fights",
    url="https://academictorrents.com/details/70e0794e2292fc051a13f05ea6f5b6c16f3d3635",
    layout="fights/newfi<N>.avi and noFights/<N>.mpg",
    signature=r"fights/newfi\d+|nofights/\d+",
    file_name=r"(newfi)?\d+",
    evidence=r"/newfi\d|/peliculas/",
)
