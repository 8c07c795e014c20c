"""The training loop."""

import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from numpy.random import default_rng
from safetensors.torch import load_file, save
from torch import Tensor

from vnpipe.console import Console
from vnpipe.errors import VnpipeError
from vnpipe.execution.devices import Device
from vnpipe.models.base import Network
from vnpipe.models.data.examples import Example, get_labels
from vnpipe.models.data.windows import TrainingWindows
from vnpipe.models.runs import TrainingHistory
from vnpipe.models.schedule import Schedule
from vnpipe.models.scorer import compute_scores
from vnpipe.stores.files import open_atomic_writer
from vnpipe.trainers.data.loader import BatchLoader
from vnpipe.trainers.metrics import compute_accuracy, compute_log_loss
from vnpipe.trainers.optimization import Optimizer

_CHECKPOINT_INTERVAL_SECONDS = 5


class Trainer:
    """Trains one network. Each epoch has its own seed, so resuming does not change the result."""

    def __init__(
        self,
        build_network: Callable[[], Network],
        schedule: Schedule,
        loader: BatchLoader,
        device: Device,
        seed: Sequence[int],
    ) -> None:
        self._schedule, self._loader, self._device, self._seed = schedule, loader, device, seed
        with device.use_seed([*seed, 0]):
            self.network = build_network().to_device(device)
        self._optimizer = Optimizer(self.network, schedule, device)
        self._best_weights: dict[str, Tensor] = {}
        self.history = TrainingHistory()

    @property
    def micro_batch_size(self) -> int:
        """The maximum number of clips in one forward pass."""
        return min(self._optimizer.micro_batch_size or 1, self._schedule.batch_size)

    def fit_network(
        self,
        train_clips: Sequence[Example],
        validation_clips: Sequence[Example],
        windows: TrainingWindows,
        checkpoint_path: Path,
        console: Console,
        progress_label: str,
    ) -> None:
        """Train, resuming from `checkpoint_path` if it exists, then load the best weights."""
        self.network.fit_normalization(windows.sample_windows(train_clips), self._loader.read_clip)
        validation_examples = windows.sample_windows(validation_clips)
        if checkpoint_path.exists():
            self._load_checkpoint(checkpoint_path)
            console.print_message(f"Resuming after epoch {len(self.history.epochs)}.")
        history, schedule = self.history, self._schedule
        epochs = range(len(history.epochs) + 1, schedule.epochs + 1)
        checkpoint_time = time.perf_counter()
        for epoch in console.track_progress(epochs, len(epochs), progress_label, "epochs"):
            if history.best_epoch and epoch - history.best_epoch > schedule.early_stopping_epochs:
                console.print_message(
                    f"Stopping early: the validation loss was lowest in epoch {history.best_epoch}."
                )
                break
            start_time, initial_blocked_seconds = time.perf_counter(), self._loader.blocked_seconds
            window_rng = default_rng([*self._seed, epoch, 3])
            train_examples = windows.sample_windows(train_clips, window_rng)
            train_metrics = self._train_epoch(train_examples, epoch)
            history.epochs.append(train_metrics | self._validate_network(validation_examples))
            if self._is_best_epoch(epoch):
                history.best_epoch = epoch
                weights = self.network.state_dict()
                self._best_weights = {name: tensor.clone() for name, tensor in weights.items()}
            history.seconds += time.perf_counter() - start_time
            history.blocked_seconds += self._loader.blocked_seconds - initial_blocked_seconds
            if time.perf_counter() - checkpoint_time > _CHECKPOINT_INTERVAL_SECONDS:
                self._save_checkpoint(checkpoint_path)
                checkpoint_time = time.perf_counter()
        self._optimizer.release_memory()
        self.network.load_state_dict(self._best_weights)

    def _train_epoch(self, examples: Sequence[Example], epoch: int) -> dict[str, float]:
        """Train for the 1-based `epoch`, and return its mean loss and accuracy."""
        schedule, device = self._schedule, self._device.torch_device
        sampling_rng = default_rng([*self._seed, epoch, 2])
        indices = schedule.sample_epoch_indices(get_labels(examples), sampling_rng)
        rng = default_rng([*self._seed, epoch])
        examples = [examples[index] for index in rng.permutation(indices)]
        step_count = math.ceil(len(examples) / schedule.batch_size)
        labels = torch.from_numpy(get_labels(examples)).to(device)
        class_weights = schedule.compute_class_weights(get_labels(examples))
        clip_weights = torch.tensor(class_weights, device=device)[labels]
        validation_losses = self._list_validation_losses()
        totals = torch.zeros(2, device=device)  # summed loss, correct prediction count
        self.network.train()
        with self._device.use_seed([*self._seed, epoch]):
            batches = self._loader.sample_batches(examples, schedule.batch_size, rng)
            for step, (batch_slice, batch) in enumerate(batches):
                progress = (epoch - 1 + (step + 0.5) / step_count) / schedule.epochs
                lr = schedule.compute_learning_rate(progress, validation_losses)
                totals += self._optimizer.run_step(
                    batch, labels[batch_slice], clip_weights[batch_slice], lr
                )
        loss, accuracy = (totals / len(examples)).tolist()
        if not math.isfinite(loss):
            raise VnpipeError(f"Training diverged in epoch {epoch}. Try a lower --lr.")
        return {"train_loss": loss, "train_accuracy": accuracy}

    def _validate_network(self, examples: Sequence[Example]) -> dict[str, float]:
        """Return the loss and accuracy on `examples`, or no metrics if it is empty."""
        if not examples:
            return {}
        with self._device.autocast():
            scores = compute_scores(self.network, self._loader, examples, self.micro_batch_size)
        labels, is_balanced = get_labels(examples), self._schedule.class_balance != "none"
        return {
            "validation_loss": compute_log_loss(labels, scores, balanced=is_balanced),
            "validation_accuracy": compute_accuracy(labels, scores),
        }

    def _list_validation_losses(self) -> list[float]:
        """Return each finished epoch's validation loss. It is empty without validation clips."""
        epochs = self.history.epochs
        return [metrics["validation_loss"] for metrics in epochs if "validation_loss" in metrics]

    def _is_best_epoch(self, epoch: int) -> bool:
        """Return whether to keep `epoch`'s weights. Without validation, the latest is the best."""
        if not self._schedule.is_checkpoint_candidate(epoch):
            return False
        losses, best_epoch = self._list_validation_losses(), self.history.best_epoch
        return not losses or not best_epoch or losses[-1] <= losses[best_epoch - 1]

    def _save_checkpoint(self, path: Path) -> None:
        """Write all training state to one safetensors file, with keys `section/name`."""
        moments, scalars = self._optimizer.get_state()
        sections = {
            "network": self.network.state_dict(),
            "best": self._best_weights,
            "history": _encode_json(msgspec.to_builtins(self.history)),
            "optimizer": _encode_json(scalars),
            **{str(parameter_index): state for parameter_index, state in moments.items()},
        }
        save_tensors(
            path,
            {
                f"{section}/{name}": tensor
                for section, tensors in sections.items()
                for name, tensor in tensors.items()
            },
        )

    def _load_checkpoint(self, path: Path) -> None:
        # `best` is absent before the first candidate epoch, and `optimizer` in 0.2.0's checkpoints.
        sections: dict[str, dict[str, Tensor]] = {"best": {}, "optimizer": _encode_json({})}
        for key, tensor in load_file(path).items():
            section, _, name = key.partition("/")
            sections.setdefault(section, {})[name] = tensor.clone()
        self.history = msgspec.convert(_decode_json(sections["history"]), TrainingHistory)
        self.network.load_state_dict(sections["network"])
        self._best_weights = sections["best"]
        moments = {int(name): state for name, state in sections.items() if name.isdecimal()}
        self._optimizer.load_state(moments, _decode_json(sections["optimizer"]))


def _encode_json(value: dict[str, Any]) -> dict[str, Tensor]:
    """Return a checkpoint section that holds `value` as a tensor of JSON bytes."""
    return {"json": torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)}


def _decode_json(section: dict[str, Tensor]) -> dict[str, Any]:
    return dict(json.loads(section["json"].numpy().tobytes()))


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Write a safetensors file atomically and durably."""
    with open_atomic_writer(path, durable=True) as file:
        file.write(save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}))
