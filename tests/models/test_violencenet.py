import cv2
import numpy as np
import pytest
import torch
from synthetic_videos import extract_and_open, make_panning_frames, write_video

from vnpipe.models.data.examples import list_examples
from vnpipe.models.violencenet import ViolenceNetConfig
from vnpipe.models.violencenet.augmentation import transform_views
from vnpipe.models.violencenet.inputs import TunedInputs, convert_flow_to_rgb
from vnpipe.models.violencenet.preprocessing import WholeClipPipeline

ALL_INPUTS = ("flow", "pseudo_flow", "rgb")


def count_parameters(config):
    return sum(parameter.numel() for parameter in config.build_network().parameters())


def read_first_clip(pipeline, store):
    return pipeline.read_clip(list_examples([store])[0])


def to_batch(clip):
    return {name: torch.tensor(values.copy())[None] for name, values in clip.items()}


def test_the_paper_preset_has_the_papers_parameter_count_and_tuned_is_no_larger():
    assert count_parameters(ViolenceNetConfig("paper", ["flow"], 224, 40, True)) == 4_480_114
    assert count_parameters(ViolenceNetConfig("tuned", ALL_INPUTS, 112, 16, True)) < 4_500_000


@pytest.mark.parametrize("preset", ["paper", "tuned"])
@pytest.mark.parametrize(("step_count", "size", "has_attention"), [(2, 16, True), (5, 50, False)])
def test_any_step_count_and_frame_size_gives_two_logits(
    learnable_store, preset, step_count, size, has_attention
):
    clip = read_first_clip(WholeClipPipeline(ALL_INPUTS, size, step_count), learnable_store)
    config = ViolenceNetConfig(preset, ALL_INPUTS, size, step_count, has_attention)
    assert config.build_network().eval()(to_batch(clip)).shape == (1, 2)


def test_the_flow_visualization_matches_opencv():
    flow = np.random.default_rng(0).normal(0, 3, (2, 20, 30)).astype(np.float32)
    magnitude, degrees = cv2.cartToPolar(*flow, angleInDegrees=True)
    value = cv2.normalize(magnitude, None, 0, 1, cv2.NORM_MINMAX)
    expected = cv2.cvtColor(np.dstack([degrees, np.ones_like(value), value]), cv2.COLOR_HSV2RGB)
    actual = convert_flow_to_rgb(torch.tensor(flow)).permute(1, 2, 0)
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_mirrored_or_reversed_flow_equals_the_flow_of_the_transformed_video(source):
    frames = make_panning_frames(5, dx=2, dy=1)
    videos = {"a": frames, "b": [frame[:, ::-1].copy() for frame in frames], "c": frames[::-1]}
    for name, video in videos.items():
        write_video(source / f"{name}.mp4", video)
    examples = list_examples([extract_and_open(source, size=64)[1]])
    original, *expected_clips = map(WholeClipPipeline(("flow",), 64, 4).read_clip, examples)
    views = {"flow": torch.tensor(np.stack([original["flow"]] * 2))}
    shifts, is_mirrored = torch.zeros(2, 2, dtype=torch.long), torch.tensor([True, False])
    actual_flows = transform_views(views, shifts, is_mirrored, ~is_mirrored)["flow"].numpy()
    for actual, expected in zip(actual_flows, expected_clips, strict=True):
        medians = [np.median(flow, (0, 2, 3)) / 32 for flow in (actual, expected["flow"])]
        np.testing.assert_allclose(*medians, atol=0.05)


def test_each_view_is_transformed_like_numpys_roll_and_flip():
    rng = np.random.default_rng(0)
    views = rng.integers(256, size=(8, 4, 3, 9, 9), dtype=np.uint8)
    shifts = rng.integers(-3, 4, (8, 2))
    is_mirrored, is_reversed = rng.random((2, 8)) < 0.5
    arguments = map(torch.tensor, (shifts, is_mirrored, is_reversed))
    actual_views = transform_views({"rgb": torch.tensor(views)}, *arguments)["rgb"]
    for index, actual in enumerate(actual_views):
        axes = [3] * int(is_mirrored[index]) + [0] * int(is_reversed[index])
        expected = np.flip(np.roll(views[index], shifts[index], (2, 3)), axes)
        np.testing.assert_array_equal(actual, expected)


def test_frames_are_reconstructed_exactly_from_a_default_store(clips):
    pipeline = WholeClipPipeline(("rgb",), 32, 9)
    actual = read_first_clip(pipeline, extract_and_open(clips, "a.zarr")[1])
    expected = read_first_clip(pipeline, extract_and_open(clips, "b.zarr", features="rgb")[1])
    np.testing.assert_array_equal(actual["rgb"], expected["rgb"])


def test_the_input_speed_is_independent_of_frame_rate_and_size(source):
    write_video(source / "a.mp4", make_panning_frames(9, dx=1), rate=24)
    speeds = []
    for name, options in ("a", {"size": 64}), ("b", {"size": 48, "fps": 12}):
        store = extract_and_open(source, f"{name}.zarr", **options)[1]
        clip = read_first_clip(WholeClipPipeline(("flow",), 16, 3), store)
        speeds.append(TunedInputs(("flow",)).eval()(to_batch(clip))[0, 0].median().item())
    assert speeds[0] == pytest.approx(speeds[1], rel=0.05)
    assert speeds[0] > 1


@pytest.mark.parametrize("preset", ["paper", "tuned"])
@pytest.mark.parametrize("size", [16, 17])
def test_the_folded_stem_equals_the_plain_convolution(preset, size):
    stem = ViolenceNetConfig(preset, ["flow"], size, 4, True).build_network().backbone[0]
    clips = torch.randn(2, stem.in_channels, 4, size, size)
    expected = torch.nn.Conv3d.forward(stem, clips)
    torch.testing.assert_close(stem.apply_folded_convolution(clips), expected)
