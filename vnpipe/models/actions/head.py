"""From steps of `action_embeddings` to the probability of violence."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from vnpipe.errors import InputError
from vnpipe.models.alarms.calibration import convert_to_scores
from vnpipe.pipeline.extractors.actions import layout
from vnpipe.pipeline.extractors.actions.layout import ActionSteps
from vnpipe.stores.files import open_atomic_writer

type Floats = NDArray[np.float32]

_PROMPT_TEMPERATURE = 0.01
_MAX_REVERSAL = 0.5  # more is as typical of sport as of a fight
_MOTION_OFFSET = 0.02  # keeps logarithms finite

# The columns of `compute_descriptors`. Without motion, `STATIC` is 1 and all others are 0.
EMBEDDINGS = slice(layout.VIDEO_EMBEDDING.stop)
PROMPT_SCORES = slice(EMBEDDINGS.stop, EMBEDDINGS.stop + 2)
REVERSAL = PROMPT_SCORES.stop
MOTION = slice(REVERSAL + 1, REVERSAL + 1 + len(layout.MotionStatistics._fields))
BIAS, STATIC = MOTION.stop, MOTION.stop + 1
DESCRIPTOR_SIZE = STATIC + 1


@dataclass(frozen=True)
class ActionHead:
    """A linear function of `compute_descriptors`. The field names are keys in saved runs."""

    # Text embeddings (prompts, C) of unit length, which describe violent and other scenes.
    image_prompts: Floats
    video_prompts: Floats
    is_violent_prompt: NDArray[np.bool_]
    weights: Floats

    @classmethod
    def from_file(cls, path: Path) -> Self:
        try:
            head = cls(**load_file(path))
            scores = head.compute_scores(np.full((1, layout.STEP_SIZE), 0.01))
        except FileNotFoundError:
            raise InputError(
                f"{path.parent} has no weights yet. Run its `train` command again."
            ) from None
        except IndexError, SafetensorError, TypeError, ValueError:
            scores = np.empty(0)
        if scores.shape != (1,) or not np.isfinite(scores).all():
            raise InputError(f"{path} is corrupt. Copy the run again.")
        return head

    def write_file(self, path: Path) -> None:
        with open_atomic_writer(path, durable=True) as file:
            file.write(save(asdict(self)))

    def compute_scores(self, steps: ActionSteps) -> NDArray[np.float64]:
        """Return each step's probability of violence. It does not depend on the other steps."""
        logits = np.vecdot(self.compute_descriptors(steps), self.weights).astype(np.float64)
        return convert_to_scores(logits)

    def compute_descriptors(self, steps: ActionSteps) -> Floats:
        """Return (steps, DESCRIPTOR_SIZE)."""
        steps = steps.astype(np.float32)
        image, video = steps[:, layout.IMAGE_EMBEDDING], steps[:, layout.VIDEO_EMBEDDING]
        is_moving = layout.find_moving_steps(steps)[:, None]
        motion = layout.MotionStatistics(*steps[:, layout.MOTION].T)
        values = np.column_stack(
            [
                image,
                video,
                self._compute_prompt_scores(image, self.image_prompts),
                self._compute_prompt_scores(video, self.video_prompts),
                np.log(np.minimum(motion.mean_reversal, _MAX_REVERSAL) + _MOTION_OFFSET),
                np.log(steps[:, layout.MOTION] + _MOTION_OFFSET),
                np.ones(len(steps)),
            ]
        )
        return np.column_stack([values * is_moving, ~is_moving]).astype(np.float32)

    def _compute_prompt_scores(self, embeddings: Floats, prompts: Floats) -> Floats:
        """Return how much more each embedding resembles the violent prompts than the others."""
        likelihoods = np.exp(
            np.matvec(prompts, embeddings).astype(np.float64) / _PROMPT_TEMPERATURE
        )
        violent, other = (
            likelihoods[:, mask].mean(axis=1)
            for mask in (self.is_violent_prompt, ~self.is_violent_prompt)
        )
        return np.asarray(np.log(violent / other), np.float32)
