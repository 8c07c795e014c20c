"""The black bars of a run's training clips."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from msgspec import UNSET

from vnpipe.errors import VnpipeError
from vnpipe.models.data.examples import list_examples
from vnpipe.models.runs import Run
from vnpipe.pipeline.media.video.margins import Margins, measure_margins
from vnpipe.stores.locations import STORE_SUFFIXES, get_store_name
from vnpipe.stores.reader import Store
from vnpipe.trainers.data.duplicates import get_footage_hash

_STORE_DIRECTORIES = (".", "features")


def find_training_margins(run: Run) -> Margins | None:
    """Return the bars that `run` records, or else measure them in its stores. None if unknown.

    Runs from releases up to 0.2.0 record no bars, and only the names of their stores.
    """
    fold = run.read_fold(1)
    if fold.margins is not UNSET:
        return None if fold.margins is None else Margins(*fold.margins)
    training_hashes = set(fold.training_video_hashes)
    with suppress(VnpipeError, OSError):
        examples = list_examples(list(_open_nearby_stores(run)))
        examples_by_hash = {get_footage_hash(example): example for example in examples}
        if training_hashes <= examples_by_hash.keys():
            examples = [examples_by_hash[video_hash] for video_hash in sorted(training_hashes)]
            return measure_margins([(example.store, example.index) for example in examples])
    return None


def _open_nearby_stores(run: Run) -> Iterator[Store]:
    """Yield the stores with the run's store names in the two directories above the run."""
    for parent, subdirectory, suffix in product(
        run.path.resolve().parents[:2], _STORE_DIRECTORIES, STORE_SUFFIXES
    ):
        for path in (parent / subdirectory).glob(f"*{suffix}"):
            if get_store_name(path) in run.config.store_names:
                yield Store(path)
