"""Whole training epochs of ViolenceNet, beside plain PyTorch.

python -m benchmarks.training.epochs STORE [DEVICE] [PRESET...]

The baseline is the same network in eager float32, with PyTorch's default layout, settings and
AdamW. Its DataLoader serves clips that are already downsampled and in memory, unaugmented.
"""

import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import torch
from msgspec import structs
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

import vnpipe
from vnpipe.cli.tuning import tune_process
from vnpipe.console import Console
from vnpipe.execution.devices import Device
from vnpipe.models.data.examples import list_examples
from vnpipe.models.data.windows import TrainingWindows
from vnpipe.models.options import TrainOptions
from vnpipe.models.violencenet import plan_training
from vnpipe.trainers.data.loader import BatchLoader
from vnpipe.trainers.loop import Trainer

EPOCH_COUNTS = {"tuned": 6, "paper": 4}
PLAIN_REPLACEMENTS = {
    "vnpipe.models.violencenet.network.choose_memory_format": lambda _: torch.contiguous_format,
    "vnpipe.models.violencenet.inputs.augment_views": lambda views: views,
    "vnpipe.models.violencenet.stem.StemConvolution.forward": torch.nn.Conv3d.forward,
}


class RandomViews(Dataset):
    def __init__(self, pipeline, examples):
        self.step_count = pipeline.step_count
        self.clips = [(pipeline.read_clip(example), example.record.label) for example in examples]

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        clip, label = self.clips[index]
        start = torch.randint(len(clip["flow"]) - self.step_count + 1, ()).item()
        steps = slice(start, start + self.step_count)
        view = {name: values[steps] if values.ndim else values for name, values in clip.items()}
        return view, label


def measure_plain_epochs(plan, pipeline, examples, device):
    """Return the seconds that each epoch took."""
    loader_options = {"pin_memory": True, "persistent_workers": True, "num_workers": 4}
    loader = DataLoader(
        RandomViews(pipeline, examples),
        plan.schedule.batch_size,
        shuffle=True,
        **(loader_options | {"multiprocessing_context": "fork"} if device.is_cuda else {}),
    )
    network, target = plan.config.build_network().to(device.torch_device), device.torch_device
    optimizer, seconds = torch.optim.AdamW(network.parameters(), plan.schedule.lr), []
    with ExitStack() as stack:
        for name, replacement in PLAIN_REPLACEMENTS.items():
            stack.enter_context(mock.patch(name, replacement))
        for _ in range(plan.schedule.epochs):
            start_time = time.perf_counter()
            for batch, labels in loader:
                logits = network({k: v.to(target, non_blocking=True) for k, v in batch.items()})
                loss = cross_entropy(logits, labels.to(target, non_blocking=True))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            loss.item()
            seconds.append(time.perf_counter() - start_time)
    return seconds


def measure_vnpipe_epochs(plan, pipeline, examples, device):
    """Return the seconds that each epoch took, and those that it was blocked on data."""
    totals = [(0.0, 0.0)]
    with (
        BatchLoader(pipeline, device, examples) as loader,
        tempfile.TemporaryDirectory() as directory,
    ):
        trainer = Trainer(plan.config.build_network, plan.schedule, loader, device, [0])

        class EpochRecorder(Console):
            def track_progress(self, epochs, *_):
                for epoch in epochs:
                    yield epoch
                    totals.append((trainer.history.seconds, trainer.history.blocked_seconds))

        trainer.fit_network(
            examples,
            [],
            TrainingWindows(examples[0].store.recipe.frames),
            Path(directory, "checkpoint"),
            EpochRecorder(quiet=True),
            "",
        )
    return np.diff(totals, axis=0).T


def compare_epochs(preset, store, device):
    plan = plan_training(TrainOptions("violencenet", preset=preset), [store], device.is_cpu)
    examples = list_examples([store])
    plan = replace(plan, schedule=structs.replace(plan.schedule, epochs=EPOCH_COUNTS[preset]))
    arguments = plan, plan.config.pipeline, examples, device
    results = {"vnpipe": measure_vnpipe_epochs(*arguments)}
    with mock.patch.object(Device, "get_cache_budget", return_value=0):
        results["vnpipe, streamed"] = measure_vnpipe_epochs(*arguments)
    plain_seconds = median(measure_plain_epochs(*arguments)[1:])
    print(f"{plan.config} on {device}")
    print(f"  plain PyTorch: {len(examples) / plain_seconds:,.0f} clips/s")
    for name, (seconds, blocked) in results.items():
        epoch_seconds = median(seconds[1:])
        print(
            f"  {name}: {len(examples) / epoch_seconds:,.0f} clips/s, "
            f"{plain_seconds / epoch_seconds:.2f}x, "
            f"waiting {blocked[1:].sum() / seconds[1:].sum():.1%}; "
            f"first epoch {seconds[0]:.1f} s, of which {blocked[0]:.1f} s waiting"
        )


if __name__ == "__main__":
    tune_process()  # for the baseline too
    store_path, device_name, *presets = [*sys.argv[1:], None][: max(2, len(sys.argv) - 1)]
    for name in presets or EPOCH_COUNTS:
        compare_epochs(name, vnpipe.open_store(store_path), Device.from_name(device_name))
