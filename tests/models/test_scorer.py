import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from vnpipe import InputError
from vnpipe.execution.devices import Device
from vnpipe.models.data.examples import list_examples
from vnpipe.models.runs import Run, read_json, write_json
from vnpipe.models.scorer import WindowScorer


def test_concurrent_calls_reproduce_the_runs_predictions(trained_run, learnable_store):
    examples = {example.name: example for example in list_examples([learnable_store])}
    predictions = trained_run.read_fold(1).test_predictions[:8]
    batches = [[examples[prediction.clip_id]] for prediction in predictions]
    with (
        WindowScorer(trained_run, Device.from_name("cpu"), thread_count=1) as scorer,
        ThreadPoolExecutor(4) as pool,
    ):
        actual = [scores.item() for scores in pool.map(scorer.score_examples, batches)]
    assert actual == pytest.approx([prediction.score for prediction in predictions], abs=1e-4)


@pytest.mark.parametrize("changes", [{"attention": False}, {"steps": "eight"}])
def test_a_model_config_that_does_not_match_the_weights_is_rejected(trained_run, changes):
    directory = Path(shutil.copytree(trained_run.path, "run"))
    config = read_json(directory / "run.json")
    config["design"] |= changes
    write_json(directory / "run.json", config)
    with pytest.raises(InputError, match="weights do not match"):
        WindowScorer(Run.open(directory), Device.from_name("cpu"))
