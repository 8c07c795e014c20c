"""Audio-visual fusion through an autoencoder mapping. Equation numbers are the paper's.

audio images  -> frozen encoder -> LSTM     = f_audio  -+-> shared encoder -> f'_visual
motion images -> frozen encoder -> ConvLSTM = f_visual -+-> shared encoder -> f'_audio
all four, concatenated or added -> classifier
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vnpipe.models.base import Batch, ClipArrays, Network, Standardize, pool_to_grid
from vnpipe.models.data.examples import Example, get_labels

_MAX_NORMALIZATION_CLIP_COUNT = 1000


@dataclass(frozen=True)
class FusionArchitecture:
    input_grid_size: int  # the side of the frozen encoder's cached feature map
    kernel_size: int  # of the ConvLSTM
    filter_count: int  # of the ConvLSTM
    output_grid_size: int  # the side to which the ConvLSTM's state is pooled
    lstm_size: int
    latent_size: int  # of the autoencoder
    # For a few hundred clips: standardized inputs, dropout, mean states instead of last states,
    # and audio dropout that makes the presence of audio independent of the label.
    is_regularized: bool

    @property
    def embedding_size(self) -> int:
        return self.filter_count * self.output_grid_size**2


class FusionEmbeddings(NamedTuple):
    """The four embeddings (B, embedding_size), in the order of equation 3."""

    visual: Tensor
    mapped_visual: Tensor
    audio: Tensor
    mapped_audio: Tensor


def _build_input_layers(channels: int, architecture: FusionArchitecture) -> nn.Sequential:
    if architecture.is_regularized:
        return nn.Sequential(Standardize(channels), nn.Dropout(0.3))
    return nn.Sequential()


class AudioBranch(nn.Module):
    """An LSTM over the audio encodings."""

    def __init__(self, channels: int, architecture: FusionArchitecture) -> None:
        super().__init__()
        self.uses_mean_state = architecture.is_regularized
        self.prepare = _build_input_layers(channels, architecture)
        self.lstm = nn.LSTM(channels, architecture.lstm_size, batch_first=True)
        self.project = nn.Linear(architecture.lstm_size, architecture.embedding_size)

    def forward(self, encodings: Tensor) -> Tensor:
        """Map (B, T, C) to f_audio."""
        states, _ = self.lstm(self.prepare(encodings.float()))
        embedding: Tensor = self.project(states.mean(1) if self.uses_mean_state else states[:, -1])
        return embedding


class VisualBranch(nn.Module):
    """A ConvLSTM over the visual encodings."""

    def __init__(self, channels: int, architecture: FusionArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.prepare = _build_input_layers(channels, architecture)
        filter_count, kernel_size = architecture.filter_count, architecture.kernel_size
        gate_channels, padding = 4 * filter_count, kernel_size // 2
        self.from_input = nn.Conv2d(channels, gate_channels, kernel_size, padding=padding)
        self.from_state = nn.Conv2d(
            filter_count, gate_channels, kernel_size, padding=padding, bias=False
        )

    def forward(self, maps: Tensor) -> Tensor:
        """Map (B, T, H, W, C) to f_visual."""
        flat_maps = self.prepare(maps.float()).flatten(0, 1).permute(0, 3, 1, 2)
        projections = self.from_input(flat_maps).unflatten(0, maps.shape[:2])
        state = cell = torch.zeros_like(projections[:, 0, : self.architecture.filter_count])
        states = []
        for projection in projections.unbind(1):
            gates = projection + self.from_state(state)
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            states.append(state := output_gate.sigmoid() * cell.tanh())
        output = torch.stack(states).mean(0) if self.architecture.is_regularized else state
        return pool_to_grid(output, self.architecture.output_grid_size).flatten(1)


class CrossModalMapping(nn.Module):
    """An autoencoder with one encoder for both modalities, and a decoder for each."""

    def __init__(self, architecture: FusionArchitecture) -> None:
        super().__init__()
        embedding_size, latent_size = architecture.embedding_size, architecture.latent_size
        self.encode = nn.Sequential(nn.Linear(embedding_size, latent_size), nn.ReLU())
        self.decode_audio = nn.Linear(latent_size, embedding_size)
        self.decode_visual = nn.Linear(latent_size, embedding_size)

    def forward(self, visual: Tensor, audio: Tensor, has_audio: Tensor) -> FusionEmbeddings:
        mapped_audio = self.decode_audio(self.encode(visual))  # equation 1
        mapped_visual = self.decode_visual(self.encode(audio))  # equation 2
        return FusionEmbeddings(visual, mapped_visual * has_audio[:, None], audio, mapped_audio)


def compute_mapping_losses(embeddings: FusionEmbeddings, modalities_correspond: Tensor) -> Tensor:
    """Return equation 4, clamped at 0. The targets are detached, or they would collapse to 0."""
    visual, mapped_visual, audio, mapped_audio = (embedding.float() for embedding in embeddings)
    errors = (audio.detach() - mapped_audio).abs() + (visual.detach() - mapped_visual).abs()
    distance = errors.mean(1)
    return torch.where(modalities_correspond, distance, (1 - distance).relu())


class FusionNetwork(Network):
    """The whole model. A modality with 0 channels has no branch, and the mapping needs both."""

    audio_keep_probabilities: Tensor  # (2,): for a training clip of each class

    def __init__(
        self,
        architecture: FusionArchitecture,
        visual_channels: int,
        audio_channels: int,
        *,
        adds_embeddings: bool,
        has_mapping: bool,
        uses_correspondence: bool,
    ) -> None:
        super().__init__()
        self.is_regularized = architecture.is_regularized
        self.adds_embeddings, self.uses_correspondence = adds_embeddings, uses_correspondence
        self.visual = VisualBranch(visual_channels, architecture) if visual_channels else None
        self.audio = AudioBranch(audio_channels, architecture) if audio_channels else None
        self.mapping = CrossModalMapping(architecture) if has_mapping else None
        embedding_size = architecture.embedding_size
        embedding_count = 4 if has_mapping else bool(visual_channels) + bool(audio_channels)
        self.classifier = nn.Sequential(
            nn.Dropout(0.3 * self.is_regularized),
            nn.Linear(embedding_size * (1 if adds_embeddings else embedding_count), embedding_size),
            nn.ReLU(),
            nn.Linear(embedding_size, 2),
        )
        self.label_smoothing = 0.1 * self.is_regularized
        self.register_buffer("audio_keep_probabilities", torch.ones(2), persistent=False)

    def fit_normalization(
        self, examples: Sequence[Example], read_clip: Callable[[Example], ClipArrays]
    ) -> None:
        has_audio = np.array([example.record.audio == "present" for example in examples])
        audio_fractions = np.array([has_audio[get_labels(examples) == n].mean() for n in (0, 1)])
        if not (min_fraction := min(audio_fractions)):
            self._disable_audio()
        elif self.is_regularized:
            self.audio_keep_probabilities.copy_(torch.tensor(min_fraction / audio_fractions))
        if not self.is_regularized:
            return
        sample = examples[:: len(examples) // _MAX_NORMALIZATION_CLIP_COUNT + 1]
        for modality, branch in ("visual", self.visual), ("audio", self.audio):
            if branch is not None and isinstance(standardize := branch.prepare[0], Standardize):
                standardize.fit_statistics(
                    clip[modality][0]
                    for clip in map(read_clip, sample)
                    if modality == "visual" or clip["has_audio"]
                )

    @torch.no_grad()
    def _disable_audio(self) -> None:
        """Make the scores independent of audio, which one class of the training clips lacks.

        The zeroed layers get no gradient while every clip's audio is masked, so they stay zero.
        """
        self.audio_keep_probabilities.zero_()
        for layer in self.audio and self.audio.project, self.mapping and self.mapping.decode_visual:
            for parameter in layer.parameters() if layer else ():
                parameter.zero_()

    def compute_embeddings(self, batch: Batch) -> Sequence[Tensor]:
        """Return `FusionEmbeddings`, or without a mapping each branch's embedding."""
        embeddings = [] if self.visual is None else [self.visual(batch["visual"])]
        if self.audio is not None:
            embeddings.append(self.audio(batch["audio"]) * batch["has_audio"][:, None])
        return embeddings if self.mapping is None else self.mapping(*embeddings, batch["has_audio"])

    def fuse_embeddings(self, embeddings: Sequence[Tensor]) -> Tensor:
        """Return the concatenation of equation 3, or the sum."""
        if self.adds_embeddings:
            return torch.stack(list(embeddings)).sum(0)
        return torch.cat(list(embeddings), 1)

    def forward(self, batch: Batch) -> Tensor:
        logits: Tensor = self.classifier(self.fuse_embeddings(self.compute_embeddings(batch)))
        return logits

    def compute_losses(
        self, batch: Batch, labels: Tensor, class_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the logits, and equation 5: the classification loss plus the mapping loss."""
        keep_probabilities = self.audio_keep_probabilities[labels]
        has_audio = batch["has_audio"] & (torch.rand_like(keep_probabilities) < keep_probabilities)
        embeddings = self.compute_embeddings({**batch, "has_audio": has_audio})
        logits = self.classifier(self.fuse_embeddings(embeddings)).float()
        losses = class_weights * self.compute_classification_losses(logits, labels)
        if isinstance(embeddings, FusionEmbeddings):
            modalities_correspond = batch["modalities_correspond"] | (not self.uses_correspondence)
            losses = losses + has_audio * compute_mapping_losses(embeddings, modalities_correspond)
        return logits, losses
