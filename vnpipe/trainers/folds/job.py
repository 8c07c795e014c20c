"""Training and testing the folds of one run, locally or on a cluster worker."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vnpipe.console import Console
from vnpipe.execution.devices import Device
from vnpipe.models.actions import is_action_run
from vnpipe.models.data.examples import get_labels
from vnpipe.models.data.windows import TrainingWindows
from vnpipe.models.registry import decode_model_config
from vnpipe.models.runs import Run, write_json
from vnpipe.models.scorer import compute_clip_scores, compute_scores
from vnpipe.trainers.data.loader import BatchLoader
from vnpipe.trainers.data.splits import Fold, list_fold_examples
from vnpipe.trainers.data.training_footage import save_training_sketches
from vnpipe.trainers.folds.action_probe import fit_action_probes
from vnpipe.trainers.folds.fitted_fold import FittedFold, evaluate_fold
from vnpipe.trainers.loop import Trainer, save_tensors


@dataclass(frozen=True)
class TrainingJob:
    """The unfinished folds of a run. It is picklable, so that a cluster worker can train it."""

    run: Run
    folds: dict[int, Fold]  # by 1-based fold number
    device: str | None

    def train_folds(self, console: Console) -> None:
        """Train each fold, and write its weights and its fold-N.json."""
        run = self.run
        if is_action_run(run):
            models = fit_action_probes(run, self.folds.values())
        else:
            models = self._train_networks(console)
        with closing(models):
            for (fold_number, fold), model in zip(self.folds.items(), models, strict=True):
                result = evaluate_fold(run, fold_number, fold, model)
                model.write_weights(run.get_weights_path(fold_number))
                if fold_number == 1:
                    save_training_sketches(run, fold.train + fold.validation)
                write_json(run.get_fold_path(fold_number), result)  # it marks the fold as finished
                self._get_checkpoint_path(fold_number).unlink(missing_ok=True)
                console.print_message(
                    f"Fold {fold_number}: {result.metrics['accuracy']:.1%} accuracy on "
                    f"{len(fold.test):,} held-out clips."
                )

    def _train_networks(self, console: Console) -> Generator[FittedFold]:
        """Yield each fold's network. It can score clips until the next one is requested."""
        run, device = self.run, Device.from_name(self.device)
        config, frame_count = decode_model_config(run.config), run.recipe.fixed_frames
        console.print_message(f"Running on {device}.")
        windows = TrainingWindows(frame_count)
        examples = windows.list_windows(list_fold_examples(self.folds.values()))
        pipeline = config.build_pipeline(examples, run.path, device, console)
        with BatchLoader(pipeline, device, examples) as loader:
            for fold_number, fold in self.folds.items():
                seed, label = [run.config.seed, fold_number], f"Fold {fold_number}"
                trainer = Trainer(config.build_network, run.config.schedule, loader, device, seed)
                checkpoint_path = self._get_checkpoint_path(fold_number)
                trainer.fit_network(
                    fold.train, fold.validation, windows, checkpoint_path, console, label
                )
                network, batch_size = trainer.network, trainer.micro_batch_size
                score_clips = partial(
                    compute_clip_scores,
                    network,
                    loader,
                    frame_count=frame_count,
                    console=Console(quiet=True),
                    max_batch_size=batch_size,
                )
                train_windows = windows.sample_windows(fold.train)
                yield FittedFold(
                    score_validation_clips=score_clips,
                    score_test_clips=score_clips,
                    train_labels=get_labels(train_windows),
                    train_scores=compute_scores(network, loader, train_windows, batch_size),
                    write_weights=partial(save_tensors, tensors=network.state_dict()),
                    history=trainer.history,
                    device=str(device),
                    parameter_count=sum(parameter.numel() for parameter in network.parameters()),
                )

    def _get_checkpoint_path(self, fold_number: int) -> Path:
        return self.run.path / f"checkpoint-{fold_number}.safetensors"
