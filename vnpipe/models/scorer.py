"""Scoring windows of features with a network."""

import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Self

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from vnpipe.console import Console
from vnpipe.errors import InputError, VnpipeError
from vnpipe.execution.cuda_graphs import GraphCache
from vnpipe.execution.devices import Device
from vnpipe.models.base import ModelConfig, Network
from vnpipe.models.data.examples import Example, Scores, get_labels
from vnpipe.models.data.view_loader import ViewLoader
from vnpipe.models.data.windows import ClipScores, combine_window_scores, list_scoring_windows
from vnpipe.models.encoders.encoder import encode_examples, get_mean_encoding_seconds
from vnpipe.models.registry import decode_model_config
from vnpipe.models.runs import Run
from vnpipe.stores.reader.base import FeatureReader

DEFAULT_SCORING_BATCH_SIZE = 8


class WindowScorer:
    """A run's first-fold model, which maps the features of a window or a stored clip to a score.

    The constructor loads `config` and `network`. Scoring needs a `with` block, which builds the
    input pipeline, starts `thread_count` reader threads and activates `device`. With
    `activate_device` false, the caller activates it around each call instead.
    """

    def __init__(
        self,
        run: Run,
        device: Device,
        thread_count: int | None = None,
        *,
        activate_device: bool = True,
    ) -> None:
        self._activate_device = activate_device
        self._run, self._device, self._thread_count = run, device, thread_count
        self.config, network = _load_model(run)
        self.network = network.to_device(device).eval()
        # Neither MPS nor `GraphCache` is thread-safe.
        self._network_lock = nullcontext() if device.is_cpu else threading.Lock()

    def __enter__(self) -> Self:
        pipeline = self.config.build_pipeline([], self._run.path, self._device, Console(quiet=True))
        self.loader = ViewLoader(
            pipeline,
            self._device,
            thread_count=self._thread_count,
            activate_device=self._activate_device,
        )
        self.loader.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.loader.__exit__()

    @property
    def min_frame_count(self) -> int:
        """The length of the shortest window that the model takes without padding."""
        return 1 + self.config.step_count

    def score_clips(self, clips: Sequence[Example], console: Console) -> ClipScores:
        """Return the result of `compute_clip_scores` for stored clips. Thread-safe."""
        frame_count = self._run.recipe.fixed_frames
        with self._network_lock:
            return compute_clip_scores(self.network, self.loader, clips, frame_count, console)

    def score_examples(self, examples: Sequence[Example]) -> Scores:
        """Return each fixed-length clip's uncalibrated probability of violence. Thread-safe."""
        with self._network_lock:
            return compute_scores(self.network, self.loader, examples)

    def score_window(self, window: FeatureReader) -> float:
        """Return the score of `window`, a reader that holds a single clip. Thread-safe."""
        return float(self.score_examples([Example(window, 0, "")])[0])


def compute_clip_scores(
    network: Network,
    loader: ViewLoader,
    clips: Sequence[Example],
    frame_count: int,
    console: Console,
    max_batch_size: int = DEFAULT_SCORING_BATCH_SIZE,
) -> ClipScores:
    """Score stored clips.

    A `--frames all` clip is scored as `predict` scores a video: it has the highest smoothed score
    of its windows of `frame_count` frames.
    """
    window_groups = [list_scoring_windows(clip, frame_count) for clip in clips]
    windows = list(chain.from_iterable(window_groups))
    encode_examples(loader.pipeline, windows, console)
    start_time = time.perf_counter()
    window_scores = compute_scores(network, loader, windows, max_batch_size)
    seconds = time.perf_counter() - start_time
    seconds += get_mean_encoding_seconds(loader.pipeline, windows) * len(windows)
    score_groups = np.split(window_scores, np.cumsum(list(map(len, window_groups)))[:-1])
    scores = list(map(combine_window_scores, window_groups, score_groups, strict=True))
    return ClipScores(np.array(scores), get_labels(windows), window_scores, seconds / len(clips))


def compute_scores(
    network: Network,
    loader: ViewLoader,
    examples: Sequence[Example],
    max_batch_size: int = DEFAULT_SCORING_BATCH_SIZE,
) -> Scores:
    """Return each clip's score: the sigmoid of its views' mean log-odds.

    It is computed in float32 unless the caller enables autocast, so that it depends neither on
    the device nor on the other clips in the batch. The batch is halved until it fits in memory.
    """
    batch_size = max_batch_size
    while True:
        try:
            return _score_views(network, loader, examples, batch_size)
        except torch.OutOfMemoryError:
            if batch_size == 1:
                raise VnpipeError(
                    "One clip does not fit in the GPU's free memory. Use another --device."
                ) from None
        batch_size, network.scoring_graphs = batch_size // 2, GraphCache()


# Not `inference_mode`: capture would make the generator's state unusable by a training graph.
@torch.no_grad()
def _score_views(
    network: Network, loader: ViewLoader, examples: Sequence[Example], batch_size: int
) -> Scores:
    network.eval()
    clip_indices, log_odds = [], []
    for indices, batch in loader.iter_scoring_batches(examples, batch_size):
        clip_indices += indices
        log_odds.append(network.scoring_graphs.run_function(network.compute_log_odds, batch))
    sums = np.bincount(clip_indices, torch.cat(log_odds).cpu().numpy())
    return torch.from_numpy(sums / np.bincount(clip_indices)).sigmoid().numpy()


def _load_model(run: Run) -> tuple[ModelConfig, Network]:
    """Return the config of `run` and its first fold's network, on the CPU."""
    try:
        config = decode_model_config(run.config)
        with torch.random.fork_rng(devices=[]):  # initialization would advance the caller's RNG
            network = config.build_network()
        network.load_state_dict(load_file(run.get_weights_path(1)))
    except FileNotFoundError:
        raise InputError(f"{run.path} has no weights yet. Run its `train` command again.") from None
    except KeyError, RuntimeError, SafetensorError, msgspec.ValidationError:
        raise InputError(f"{run.path} is corrupt: its weights do not match its run.json.") from None
    return config, network
