"""An epoch of the fusion model from cached encodings, beside encoding on the fly.

python -m benchmarks.training.encoder_cache STORE
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from msgspec import structs

import vnpipe
from vnpipe.console import Console
from vnpipe.execution.devices import Device
from vnpipe.models import fusion
from vnpipe.models.data.examples import list_examples
from vnpipe.models.data.windows import TrainingWindows
from vnpipe.models.options import TrainOptions
from vnpipe.trainers.data.loader import BatchLoader
from vnpipe.trainers.loop import Trainer

store, device = vnpipe.open_store(sys.argv[1]), Device.from_name(None)
examples, console = list_examples([store])[:: max(1, len(store) // 48)], Console(quiet=True)
seconds = {}
with tempfile.TemporaryDirectory() as directory:
    os.environ["VNPIPE_CACHE"] = directory
    plan = fusion.plan_training(TrainOptions("fusion"), [store], device.is_cpu)
    schedule = structs.replace(plan.schedule, epochs=1)
    pipeline = plan.config.build_pipeline([], Path(), device, console)
    pipeline.read_clip(list_examples([store])[1])  # loads the encoder
    for name in "uncached", "cached":
        with BatchLoader(pipeline, device, examples) as loader:
            trainer = Trainer(plan.config.build_network, schedule, loader, device, [0])
            start_time = time.perf_counter()
            trainer.fit_network(
                examples,
                [],
                TrainingWindows(store.recipe.frames),
                Path(directory, f"{name}.checkpoint"),
                console,
                "",
            )
            seconds[name] = time.perf_counter() - start_time
        print(f"{len(examples)} clips, {name}: {seconds[name]:.2f} s")
print(f"{seconds['uncached'] / seconds['cached']:.0f}x")
