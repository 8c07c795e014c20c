import json
import logging
import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from scenes import make_scene
from scores import compute_raw_scores
from synthetic_videos import extract_and_open, make_panning_frames, write_video

import vnpipe
from vnpipe import InputError
from vnpipe.detection.onnx_export import _TraceableScorer
from vnpipe.models.runs import read_json, write_json
from vnpipe.models.violencenet.inputs import PaperInputs
from vnpipe.models.violencenet.preprocessing import WholeClipPipeline
from vnpipe.stores.catalog.recipe import Recipe

ALL_INPUTS = ["flow", "pseudo_flow", "rgb"]


def read_onnx_inputs(store, index):
    inputs = {name: store.read_stored(name, index)[None] for name in ALL_INPUTS}
    return inputs | {"step_seconds": np.float32([store.clips[index].frame_interval])}


def test_onnxruntime_reproduces_the_runs_scores(trained_run, learnable_store):
    log_level = logging.getLogger("torch.onnx").level
    path = vnpipe.export(trained_run, out="model.onnx")
    assert logging.getLogger("torch.onnx").level == log_level
    session = onnxruntime.InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    run_json = read_json(trained_run.path / "run.json")
    assert {key: json.loads(value) for key, value in metadata.items()} == {
        "recipe": run_json["recipe"],
        "classes": ["non-violent", "violent"],
        "design": run_json["design"],
    }
    assert os.fsencode(Path(vnpipe.__file__).parent) not in path.read_bytes()
    video_directory = learnable_store.path.parent / "videos"
    store = extract_and_open(video_directory, "all.zarr", features=ALL_INPUTS)[1]
    for prediction in trained_run.read_predictions()[:4]:
        inputs = read_onnx_inputs(store, store.clip_ids.index(prediction.clip_id))
        assert session.run(None, inputs)[0] == pytest.approx([prediction.score], abs=1e-3)


def test_the_exported_flow_visualization_has_the_same_colors():
    flow = torch.randint(-3, 4, (1, 2, 2, 9, 9), generator=torch.Generator().manual_seed(0)).float()
    flow[0, 0] = 0  # a padded step, where no pixel has a direction
    input_layer = PaperInputs(("flow",)).eval()
    program = torch.onnx.export(input_layer, kwargs={"batch": {"flow": flow}}, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (actual,) = session.run(None, {session.get_inputs()[0].name: flow.numpy()})
    np.testing.assert_allclose(actual, input_layer({"flow": flow}), atol=1e-5)


def test_exported_downsampling_never_returns_negative_zero():
    scorer = _TraceableScorer(WholeClipPipeline(("flow",), 16, 1), None, Recipe(2, 64))
    steps = torch.zeros(1, 2, 64, 64, dtype=torch.int16)
    steps[..., ::4, ::4] = -1  # each 4x4 mean is -1/16
    assert not scorer._downsample_frames(steps).signbit().any()


@pytest.mark.parametrize("frame_count", [4, 20], ids=["shorter than a view", "several views"])
def test_a_padded_clip_gets_the_same_score_as_in_pytorch(trained_run, frame_count):
    write_video("videos/fight/full.mp4", make_scene(25, 0.8, (0.4, 1)))
    write_video("videos/fight/padded.mp4", make_scene(25, 0.44, (0.2, 1)))
    write_video("videos/fight/short.mp4", make_panning_frames(4, 3))
    frames = make_panning_frames(5, 4)
    # This clip's last real steps are indistinguishable from padding.
    write_video("videos/fight/static.mp4", frames + frames[-1:] * 12, options={"qp": "0"})
    store = extract_and_open("videos", "store.zarr", features=ALL_INPUTS, frames=frame_count)[1]
    run_directory = Path(shutil.copytree(trained_run.path, "run"))
    run_json = read_json(run_directory / "run.json")
    run_json["recipe"]["frames"] = frame_count
    write_json(run_directory / "run.json", run_json)
    session = onnxruntime.InferenceSession(vnpipe.export(run_directory))

    expected = compute_raw_scores(trained_run.path, store)
    assert [node.name for node in session.get_inputs()] == [*ALL_INPUTS, "step_seconds"]
    for index, clip in enumerate(store.clips):
        inputs = read_onnx_inputs(store, index)
        (actual,) = session.run(None, inputs | {"length": np.int64([clip.length])})
        assert actual == pytest.approx([expected[clip.clip_id]], abs=1e-5)
        if "static" not in clip.clip_id:
            assert session.run(None, inputs)[0] == actual


def test_an_unwritable_output_path_is_rejected_before_the_export(trained_run, monkeypatch):
    monkeypatch.delattr(torch.onnx, "export")
    Path("file").touch()
    with pytest.raises(InputError, match="write file/model"):
        vnpipe.export(trained_run, out="file/model.onnx")
