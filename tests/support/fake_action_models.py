"""Stand-ins for the encoders of `action_embeddings`, so that tests need no download."""

from dataclasses import dataclass

import numpy as np
from synthetic_videos import make_texture

from vnpipe import FeatureExtractor
from vnpipe.models.actions import BUILTIN_DIRECTORY
from vnpipe.models.actions.head import ActionHead
from vnpipe.pipeline.extractors.actions.extractor import ActionExtractor


@dataclass(frozen=True, kw_only=True)
class ColorEncoder(FeatureExtractor):
    """Embeds red images near the built-in head's violent prompts, and others near the rest."""

    prompts_name: str

    def get_spec(self):
        raise NotImplementedError

    def load_model(self, device):
        head = ActionHead.from_file(BUILTIN_DIRECTORY / "fold-1.safetensors")
        prompts, is_violent = getattr(head, self.prompts_name), head.is_violent_prompt
        direction = prompts[is_violent].mean(0) - prompts[~is_violent].mean(0)

        def encode_frames(batch):
            red, _, blue = batch.mean(axis=(1, 2, 3)).T
            return prompts.mean(0) + np.tanh((red - blue - 5) / 10)[:, None] * direction

        return encode_frames


def use_color_encoders(monkeypatch):
    extractor = ActionExtractor(
        image_extractor=ColorEncoder(prompts_name="image_prompts"),
        video_extractor=ColorEncoder(prompts_name="video_prompts"),
    )
    monkeypatch.setattr(ActionExtractor, "from_environment", lambda *_: extractor)


def draw_shaking_patch(frame_count, color="red", position=(40, 20), seed=0):
    """Return 96x128 frames of a gray texture, in which a 32-pixel patch moves to and fro."""
    background, patch = (
        make_texture(*shape, seed)[..., :1].repeat(3, 2) for shape in ((96, 128), (32, 32))
    )
    patch[..., 0 if color == "red" else 2] = 255
    frames = []
    for index in range(frame_count):
        x, y = position[0] + round(4 * np.sin(index * 0.7)), position[1]
        frames.append(background.copy())
        frames[-1][y : y + 32, x : x + 32] = patch
    return frames
