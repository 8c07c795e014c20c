"""The loader and the training loop, on the CPU and on a GPU if one is available."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from vnpipe.console import Console
from vnpipe.execution.devices import Device
from vnpipe.models.base import Network, pool_to_grid
from vnpipe.models.data.examples import list_examples
from vnpipe.models.data.windows import TrainingWindows
from vnpipe.models.schedule import Schedule
from vnpipe.models.scorer import compute_scores
from vnpipe.models.violencenet import ViolenceNetConfig
from vnpipe.models.violencenet.preprocessing import WindowPipeline
from vnpipe.trainers import loop
from vnpipe.trainers.data.loader import BatchLoader
from vnpipe.trainers.optimization import Optimizer

INPUTS = ("flow", "pseudo_flow", "rgb")
TUNED_CONFIG = ViolenceNetConfig("tuned", INPUTS, 16, 4, True)
PAPER_CONFIG = ViolenceNetConfig("paper", ("flow",), 32, 6, True)
SCHEDULE = Schedule(4, 8, 1e-3, 0.05, "one_cycle", "weights", 10)
CPU = Device(torch.device("cpu"), torch.float32)

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=requires_cuda)])
def device(request):
    return Device.from_name(request.param)


@pytest.fixture
def examples(learnable_store):
    return list_examples([learnable_store])[::3]  # 27, so that batches have two sizes


class LinearNetwork(Network):
    def __init__(self, max_batch_size=math.inf):
        super().__init__()
        self.layer, self.max_batch_size = torch.nn.Linear(3, 2), max_batch_size
        torch.nn.init.ones_(self.layer.weight)
        torch.nn.init.zeros_(self.layer.bias)

    def forward(self, batch):
        if len(batch["x"]) > self.max_batch_size:
            raise torch.OutOfMemoryError
        return self.layer(batch["x"])


def train_network(config, examples, device):
    """Return the trained weights and the scores that they give."""
    with BatchLoader(config.build_pipeline([], None, device, None), device, examples) as loader:
        trainer = loop.Trainer(config.build_network, SCHEDULE, loader, device, [0])
        trainer.fit_network(
            examples, examples[:10], TrainingWindows(7), Path("checkpoint"), Console(quiet=True), ""
        )
        return trainer.network.state_dict(), compute_scores(trainer.network, loader, examples)


def assert_same_result(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("cache_budget", [0, 10**9], ids=["streamed", "on the device"])
def test_batches_contain_the_expected_steps_of_each_clip(
    examples, device, cache_budget, monkeypatch
):
    monkeypatch.setattr(Device, "get_cache_budget", lambda _: cache_budget)
    pipeline = WindowPipeline(INPUTS, 16, 4)
    clips = [pipeline.read_clip(example) for example in examples]

    def assert_view(batch, row, clip, start):
        for name, values in clip.items():
            expected = values[start : start + 4] if name in INPUTS else values
            np.testing.assert_array_equal(batch[name][row].cpu(), expected, strict=True)

    with BatchLoader(pipeline, device, examples) as loader:
        for seed in range(2):  # the second pass reads the cache
            starts = np.random.default_rng(seed).integers([3] * len(examples))
            batches = list(loader.sample_batches(examples, 8, np.random.default_rng(seed)))
            assert [len(batch["rgb"]) for _, batch in batches] == [7, 7, 7, 6]
            for batch_slice, batch in batches:
                for row, index in enumerate(range(len(examples))[batch_slice]):
                    assert_view(batch, row, clips[index], starts[index])
        views = [
            (batch, row, index)
            for indices, batch in loader.iter_scoring_batches(examples, 5)
            for row, index in enumerate(indices)
        ]
    assert [index for _, _, index in views] == np.arange(len(examples)).repeat(2).tolist()
    for view_index, (batch, row, index) in enumerate(views):
        assert_view(batch, row, clips[index], start=view_index % 2 * 2)


def test_a_resumed_run_ends_with_the_same_weights(examples, device, monkeypatch):
    expected = train_network(TUNED_CONFIG, examples, device)
    Path("checkpoint").unlink(missing_ok=True)
    save_tensors = loop.save_tensors

    def save_and_interrupt(path, tensors):
        save_tensors(path, tensors)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop, "_CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(loop, "save_tensors", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train_network(TUNED_CONFIG, examples, device)
    assert_same_result(train_network(TUNED_CONFIG, examples, device), expected)


def test_training_leaves_the_callers_rng_and_settings_unchanged(examples, device):
    def get_global_state():
        cudnn = torch.backends.cudnn
        states = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
        return [state.tolist() for state in states], cudnn.allow_tf32, cudnn.deterministic

    expected = get_global_state()
    train_network(TUNED_CONFIG, examples[::4], device)
    assert get_global_state() == expected


def test_a_batch_that_runs_out_of_memory_is_split_and_gives_the_same_gradient():
    batch, labels = {"x": torch.randn(7, 3)}, torch.tensor([0, 1] * 3 + [1])
    weights, reference_network, network = torch.arange(7.0), LinearNetwork(), LinearNetwork(2)
    losses = torch.nn.functional.cross_entropy(reference_network(batch), labels, reduction="none")
    (weights * losses).mean().backward()

    optimizer = Optimizer(network, SCHEDULE, CPU)
    optimizer.run_step(batch, labels, weights, lr=0.1)
    torch.testing.assert_close(network.layer.weight.grad, reference_network.layer.weight.grad)

    resumed_optimizer = Optimizer(network, SCHEDULE, CPU)
    resumed_optimizer.load_state(*optimizer.get_state())
    assert resumed_optimizer.micro_batch_size == 2


@pytest.mark.parametrize(("size", "grid"), [(1, 2), (2, 2), (7, 2), (6, 4), (8, 1)])
def test_pooling_equals_adaptive_average_pooling(size, grid):
    maps = torch.randn(2, 3, size, size + 1)
    expected = torch.nn.functional.adaptive_avg_pool2d(maps, grid)
    torch.testing.assert_close(pool_to_grid(maps, grid), expected)


@requires_cuda
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("config", [TUNED_CONFIG, PAPER_CONFIG], ids=["tuned", "paper"])
def test_cuda_graphs_give_the_eager_result(examples, config, precision, monkeypatch):
    device = replace(Device.from_name("cuda"), precision=precision)
    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL_SECONDS", math.inf)
    monkeypatch.setenv("VNPIPE_CUDA_GRAPHS", "1")
    actual = train_network(config, examples, device)
    monkeypatch.setenv("VNPIPE_CUDA_GRAPHS", "0")
    assert_same_result(actual, train_network(config, examples, device))


@requires_cuda
def test_cuda_scores_equal_cpu_scores(examples):
    device, network = Device.from_name("cuda"), TUNED_CONFIG.build_network()
    weights, actual = train_network(TUNED_CONFIG, examples, device)
    network.load_state_dict(weights)
    with BatchLoader(TUNED_CONFIG.build_pipeline([], None, CPU, None), CPU) as loader:
        np.testing.assert_allclose(actual, compute_scores(network, loader, examples), atol=1e-5)


@requires_cuda
@pytest.mark.parametrize("cache_budget", [0, 10**9], ids=["streamed", "on the device"])
def test_cuda_steps_do_not_synchronize_with_the_host(examples, cache_budget, monkeypatch):
    monkeypatch.setattr(Device, "get_cache_budget", lambda _: cache_budget)
    device = Device.from_name("cuda")
    optimizer = Optimizer(TUNED_CONFIG.build_network().to_device(device), SCHEDULE, device)
    labels = torch.arange(len(examples), device="cuda") % 2
    with BatchLoader(
        TUNED_CONFIG.build_pipeline([], None, device, None), device, examples
    ) as loader:
        for mode in "default", "default", "default", "error":
            batches = loader.sample_batches(examples, 8, np.random.default_rng(0))
            next(batches)  # uploads the epoch's indices
            torch.cuda.set_sync_debug_mode(mode)
            try:
                totals = [
                    optimizer.run_step(batch, labels[batch_slice], labels[batch_slice], 1e-3)
                    for batch_slice, batch in batches
                ]
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(totals).isfinite().all()
