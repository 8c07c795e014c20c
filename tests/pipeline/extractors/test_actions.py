"""`action_embeddings`, on synthetic motion and with stand-in encoders."""

import numpy as np
import pytest
import zarr
from fake_action_models import draw_shaking_patch, use_color_encoders
from hypothesis import given
from hypothesis import strategies as st
from inline_jobs import patch_executor
from synthetic_videos import make_texture, write_video

import vnpipe
from vnpipe.pipeline.extractors.actions import layout
from vnpipe.pipeline.extractors.actions.extractor import ActionExtractor
from vnpipe.pipeline.extractors.actions.views import (
    list_step_bounds,
    prepare_views,
    sample_step_frames,
)
from vnpipe.pipeline.extractors.encoders.base import locate_files
from vnpipe.pipeline.media.video.source_frame import SourceFrame


def prepare_images(images, rate=10):
    planes = (image.transpose(2, 0, 1) for image in images)
    return prepare_views([SourceFrame.from_rgb(n / rate, rgb) for n, rgb in enumerate(planes)])


@pytest.mark.parametrize("position", [(10, 4), (48, 32), (88, 60)])
def test_the_region_contains_the_patch_that_reverses_direction(position):
    region = prepare_images(draw_shaking_patch(20, position=position)).region
    center_x, center_y = (position[0] + 16) / 128, (position[1] + 16) / 96
    assert region.x < center_x < region.x + region.width <= 1
    assert region.y < center_y < region.y + region.height <= 1
    assert region.width * 128 == pytest.approx(region.height * 96)
    assert region.height < 0.8


def test_the_region_ignores_a_faster_object_that_keeps_its_direction():
    images = draw_shaking_patch(20, position=(8, 4))
    for index, image in enumerate(images):
        image[64:, 4 * index : 4 * index + 48] = make_texture(32, 48, seed=1)
    region = prepare_images(images).region
    assert region.y + region.height / 2 < 0.4


def test_a_static_scene_gives_no_views():
    rng = np.random.default_rng(0)
    (image,) = draw_shaking_patch(1)
    noisy = (image + rng.normal(0, 2, (20, *image.shape))).clip(0, 255).astype(np.uint8)
    assert prepare_images(noisy) is None
    assert prepare_images(draw_shaking_patch(2)) is None


@given(st.integers(1, 3000), st.floats(1 / 240, 10))
def test_steps_sample_ascending_frames_of_about_two_seconds(frame_count, interval):
    bounds = list_step_bounds(frame_count, interval).tolist()
    samples = [sample_step_frames(*step) for step in bounds]
    indices = [index for step in samples for index in step]
    assert indices == sorted(set(indices)) and 0 <= indices[0] <= indices[-1] < frame_count
    assert all(1 <= len(step) <= 20 for step in samples)
    assert len(bounds) == frame_count or abs(2 * len(bounds) - frame_count * interval) < 2


@pytest.mark.parametrize("frames", ["all", 150])
def test_a_clip_has_a_step_for_every_two_seconds_at_any_frame_rate(source, monkeypatch, frames):
    use_color_encoders(monkeypatch)
    for rate in 10, 25:
        moving = draw_shaking_patch(2 * rate)
        write_video(source / f"{rate}.mp4", moving[:1] * 4 * rate + moving, rate=rate)
    patch_executor(monkeypatch)
    result = vnpipe.extract(
        source, features="action_embeddings", frames=frames, size=32, quiet=True
    )
    store = vnpipe.open_store(result.store)
    for index in range(2):
        steps = store.read("action_embeddings", index)
        assert store.read_timestamps("action_embeddings", index) == pytest.approx([0, 2, 4])
        assert layout.find_moving_steps(steps).tolist() == [False, False, True]
        assert not steps[:2].any()
        assert np.linalg.norm(steps[2, layout.VIDEO_EMBEDDING]) == pytest.approx(1, abs=0.01)
        assert np.array_equal(zarr.open_group(store.path)["action_embeddings"][index], steps)


@pytest.mark.parametrize("has_directory", [False, True])
def test_missing_encoders_are_an_error_that_says_what_to_download(monkeypatch, has_directory):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "empty")
    locate_files.cache_clear()
    if has_directory:
        monkeypatch.setenv("VNPIPE_ENCODER_DIRECTORY", "empty")
    with pytest.raises(vnpipe.InputError, match="set VNPIPE_ENCODER_DIRECTORY") as error_info:
        ActionExtractor.from_environment()
    assert "hf download microsoft/xclip-base-patch32 config.json" in str(error_info.value)
