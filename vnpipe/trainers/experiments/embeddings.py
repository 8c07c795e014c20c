"""Two-dimensional projections of the fusion model's embeddings, for the experiment report."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from vnpipe.execution.devices import Device
from vnpipe.models.data.examples import Example, get_labels
from vnpipe.models.data.windows import TrainingWindows
from vnpipe.models.fusion.network import FusionNetwork
from vnpipe.models.runs import Run
from vnpipe.models.scorer import DEFAULT_SCORING_BATCH_SIZE, WindowScorer
from vnpipe.trainers.experiments.tables import LabeledPoints

_MIN_CLIP_COUNT = 4
_MAX_CLIPS_PER_CLASS = 230
_PRINCIPAL_COMPONENT_COUNT = 30


@torch.inference_mode()
def compute_embedding_projections(
    run: Run, examples: Sequence[Example], device: Device
) -> dict[str, LabeledPoints]:
    """Return the first fold's embeddings before and after the cross-modal mapping, by title."""
    examples = TrainingWindows(run.recipe.fixed_frames).sample_windows(examples)
    classes = (
        [example for example in examples if example.record.label == label] for label in (0, 1)
    )
    examples = [example for members in classes for example in members[:_MAX_CLIPS_PER_CLASS]]
    if len(examples) < _MIN_CLIP_COUNT:
        return {}
    with WindowScorer(run, device) as scorer:
        assert isinstance(scorer.network, FusionNetwork)
        batches = [
            scorer.network.compute_embeddings(batch)
            for _, batch in scorer.loader.iter_scoring_batches(examples, DEFAULT_SCORING_BATCH_SIZE)
        ]
    visual, mapped_visual, audio, mapped_audio = map(torch.cat, zip(*batches, strict=True))
    embeddings = {
        "Before the mapping": torch.cat([visual, audio], 1),
        "After the mapping": torch.cat([mapped_visual, mapped_audio], 1),
    }
    return {
        title: (_reduce_dimensions(vectors.cpu().numpy()), get_labels(examples))
        for title, vectors in embeddings.items()
    }


def _reduce_dimensions(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Reduce (clips, channels) to (clips, 2), by PCA and then t-SNE."""
    pca = PCA(min(_PRINCIPAL_COMPONENT_COUNT, *vectors.shape), random_state=0)
    tsne = TSNE(perplexity=min(30, len(vectors) / 4), random_state=0)
    return np.asarray(tsne.fit_transform(pca.fit_transform(vectors)))
