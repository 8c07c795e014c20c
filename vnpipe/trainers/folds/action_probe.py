"""`train probe --init-from`: adapting the head of `builtin`, or of a probe that started from it."""

from collections.abc import Generator, Iterable, Sequence
from functools import cache, partial
from time import perf_counter

from vnpipe.console import Console, escape_line
from vnpipe.errors import InputError
from vnpipe.models.actions import ActionConfig, is_action_run
from vnpipe.models.actions.fitting import adapt_head
from vnpipe.models.actions.head import ActionHead
from vnpipe.models.actions.stored_clips import ActionScorer, list_bags
from vnpipe.models.base import TrainingPlan
from vnpipe.models.data.examples import Example, get_labels
from vnpipe.models.options import TrainOptions
from vnpipe.models.runs import INITIAL_RUN_NAME, Run, TrainingHistory
from vnpipe.models.schedule import Schedule
from vnpipe.stores.files import compute_file_digest
from vnpipe.trainers.data.splits import Fold
from vnpipe.trainers.folds.fitted_fold import FittedFold

# Only the class balance applies, because the fit runs until it converges.
SCHEDULE = Schedule(1, 1, 1.0, 0.0, "none", "weights", 1)


def plan_action_probe(options: TrainOptions, initial_run: Run) -> TrainingPlan:
    """Return a plan that copies the first fold of `initial_run` into the new run."""
    if options.model != "probe" or not is_action_run(initial_run):
        raise InputError(
            "--init-from is for `train probe`, and takes `builtin` or a probe that was trained "
            f"from it; got `train {options.model}` and {escape_line(str(initial_run.path))}."
        )
    options.reject_unsupported_options("train probe --init-from")
    if options.epochs or options.batch_size or options.lr:
        raise InputError("With --init-from, the probe takes no --epochs, --batch-size or --lr.")
    weights_path = initial_run.get_weights_path(1)
    ActionHead.from_file(weights_path)
    paths = [
        initial_run.path / "run.json",
        initial_run.get_fold_path(1),
        weights_path,
        initial_run.sketches_path,
    ]
    files = {f"{INITIAL_RUN_NAME}/{path.name}": path for path in paths if path.exists()}
    return TrainingPlan(ActionConfig(compute_file_digest(weights_path)), SCHEDULE, files)


def fit_action_probes(run: Run, folds: Iterable[Fold]) -> Generator[FittedFold]:
    """Yield each fold's head. A separate head, fitted without them, scores the validation clips."""
    initial_run = Run.open(run.path / INITIAL_RUN_NAME)
    prior = ActionHead.from_file(initial_run.get_weights_path(1))
    threshold, console = initial_run.read_fold(1).threshold, Console(quiet=True)
    list_clip_bags = cache(partial(list_bags, prior))

    def fit_scorer(clips: Sequence[Example]) -> ActionScorer:
        bags = [bag for clip in clips for bag in list_clip_bags(clip)]
        return ActionScorer(adapt_head(prior, threshold, bags))

    for fold in folds:
        start_time = perf_counter()
        scorer = fit_scorer(fold.train + fold.validation)
        validation_scorer = fit_scorer(fold.train) if fold.validation else scorer
        yield FittedFold(
            score_validation_clips=partial(validation_scorer.score_clips, console=console),
            score_test_clips=partial(scorer.score_clips, console=console),
            history=TrainingHistory(seconds=perf_counter() - start_time),
            train_labels=get_labels(fold.train),
            train_scores=scorer.score_clips(fold.train, console).scores,
            write_weights=scorer.head.write_file,
            device="cpu in float32",
            parameter_count=len(prior.weights),
        )
