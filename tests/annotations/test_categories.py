import csv

from annotated_stores import import_text
from sklearn.metrics import recall_score

import vnpipe
from vnpipe.reports.text.runs import format_evaluation_result, format_training_result


def test_train_and_evaluate_report_recall_by_category(blank_curves, learnable_store):
    vnpipe.copy(learnable_store, "a.zarr", quiet=True)
    options = {"out": "run", "epochs": 1, "folds": 2, "quiet": True}
    assert vnpipe.train("violencenet", "a.zarr", **options).metrics["categories"] == {}
    categories = {
        clip.clip_id: ["<b>kick", "push", ""][index % 3] if clip.label else "hug"
        for index, clip in enumerate(learnable_store.clips)
    }
    import_text("\n".join(map(",".join, [("path", "category"), *categories.items()])))
    run = vnpipe.train("violencenet", "a.zarr", **options)
    evaluation = vnpipe.evaluate(run, "a.zarr", quiet=True)
    with (run.path / "predictions.csv").open() as file:
        predictions = list(csv.DictReader(file))

    for metrics, folds in (run.metrics, "12"), (evaluation, "1"):
        assert set(metrics["categories"]) == {"<b>kick", "push", "hug"}
        for name, actual in metrics["categories"].items():
            is_flagged = [
                float(row["score"]) >= run.read_fold(int(row["fold"])).threshold
                for row in predictions
                if row["fold"] in folds and categories[row["clip_id"]] == name
            ]
            rate = recall_score([True] * len(is_flagged), is_flagged)
            rates = (None, rate) if name == "hug" else (rate, None)
            assert tuple(actual.values()) == (len(is_flagged), *rates)
    assert "<b>kick" in format_training_result(run)
    assert "<b>kick" in format_evaluation_result(evaluation)
    assert "<td>&lt;b&gt;kick" in (run.path / "report.html").read_text()
