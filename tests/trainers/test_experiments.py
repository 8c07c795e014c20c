"""The ViolenceNet experiments, and the files that an experiment writes."""

import json

from synthetic_videos import extract_and_open, make_panning_frames, write_video

import vnpipe

FAST_OPTIONS = {"size": 16, "epochs": 1, "quiet": True}


def test_ablation_has_four_cells_and_resumes(learnable_store, visit):
    result = vnpipe.experiment("ablation", learnable_store.path, **FAST_OPTIONS)
    assert [(cell.setting["input"], cell.setting["attention"]) for cell in result.cells] == [
        (feature, attention) for feature in ("flow", "pseudo_flow") for attention in ("yes", "no")
    ]
    expected_times = {path: path.stat().st_mtime_ns for path in result.path.rglob("*.safetensors")}
    assert vnpipe.experiment("ablation", learnable_store.path, **FAST_OPTIONS).cells == result.cells
    assert {path: path.stat().st_mtime_ns for path in expected_times} == expected_times
    assert visit(result.path / "report.html").locator(".results tr").count() == 5


def test_cross_dataset_tests_every_pair_and_leaves_each_store_out(tmp_path):
    for store_index, name in enumerate("abc"):
        for index in range(6):
            directory = tmp_path / name / ["normal", "fight"][index % 2]
            frames = make_panning_frames(4, 1 + index % 2, seed=10 * store_index + index)
            write_video(directory / f"{index}.mp4", frames)
        extract_and_open(tmp_path / name, f"features/{name}.zarr")
    cells = vnpipe.experiment("cross-dataset", **FAST_OPTIONS).cells
    expected_pairs = [(train_name, test_name) for train_name in "abc" for test_name in "abc"]
    expected_pairs += [("b+c", "a"), ("a+c", "b"), ("a+b", "c")]
    assert [tuple(cell.setting.values()) for cell in cells] == expected_pairs
    expected_metrics = vnpipe.evaluate("runs/cross-dataset-a+b+c/a", "features/b.zarr")
    assert cells[1].metrics["accuracy"] == expected_metrics["accuracy"]


def test_experiment_files_keep_their_serialized_keys(clips):
    store = extract_and_open(clips)[1]
    result = vnpipe.experiment("ablation", store.path, lr=0.5, seed=3, device="cpu", **FAST_OPTIONS)
    assert json.loads((result.path / "experiment.json").read_text()) == {
        "experiment": "ablation",
        "stores": ["store"],
        "model": "violencenet",
        "choices": {
            "preset": "tuned",
            "inputs": None,
            "size": 16,
            "attention": None,
            "encoder": None,
            "combine": None,
            "mapping": None,
            "correspondence": None,
            "balance": None,
        },
        "split": None,
        "folds": 1,
        "epochs": 1,
        "batch_size": None,
        "lr": 0.5,
        "seed": 3,
        "device": None,
        "cluster": False,
        "address": None,
        "clips": [store.digest],
    }
    cells = json.loads((result.path / "results.json").read_text())["cells"]
    assert [list(cell) for cell in cells] == [["setting", "metrics", "spread", "paper"]] * 4
    assert cells[0]["setting"] == {"dataset": "store", "input": "flow", "attention": "yes"}
