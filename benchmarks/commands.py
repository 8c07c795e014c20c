"""Every command and its Python call, on a small input and a large one, each beside a baseline.

    python -m benchmarks.commands DATA SCRATCH [PATTERN]

DATA holds hockey, scfd, rlvs and esc10. SCRATCH keeps inputs, stores and runs, which later rows
need from earlier ones. PATTERN picks rows by title. Each time is of a whole fresh process.
"""

import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.extraction import kernel
from benchmarks.support import inputs
from benchmarks.support.timing import VNPIPE, measure_command

data_directory, scratch_directory = (Path(argument).absolute() for argument in sys.argv[1:3])
pattern = next(iter(sys.argv[3:]), "")
prepare_source = partial(inputs.prepare_input, data=data_directory, scratch=scratch_directory)

SCRIPT = Path(__file__).with_name("opencv_script.py")
WORKERS, QUICK_SECONDS = 2, 2
EXTRACTIONS = [  # input, size
    ("ten", 224),
    ("ten", 112),
    ("sixty", 112),
    ("sixty", 448),
    ("720p", 224),
    ("1080p", 224),
    ("long", 224),
    ("audio-heavy", 224),
    ("scfd", 224),
    ("hockey", 224),
    ("20000", 32),
]
baseline_seconds = {}


def make_python_command(code):
    return [sys.executable, "-c", code]


def get_store_path(name, size=224):
    return scratch_directory / f"{name}-{size}.zarr"


def make_script_baseline(videos, out, size=224):
    return "OpenCV script", [sys.executable, SCRIPT, videos, out, WORKERS, size]


def measure_seconds(command, output):
    """Time `command` without `output` or a cache. Return the median of five if it is short."""

    def measure_run():
        shutil.rmtree(scratch_directory / "cache", ignore_errors=True)
        if output and output.is_dir():
            shutil.rmtree(output)
        elif output:
            output.unlink(missing_ok=True)
        return measure_command(*command).seconds

    first_seconds = measure_run()
    if first_seconds > QUICK_SECONDS:
        return first_seconds
    return median([first_seconds, *(measure_run() for _ in range(4))])


def print_row(title, baseline, name, *arguments, call=None, output=None, **options):
    """Time `vnpipe NAME ARGUMENTS --OPTIONS`, its Python call, and `baseline` (name, command)."""
    if not re.search(pattern, title):
        return
    flags = [argument for option, value in options.items() for argument in (f"--{option}", value)]
    flags = [argument for argument in flags if argument is not True]
    plain = {k: str(v) if isinstance(v, Path) else v for k, v in options.items()}
    call = call or f"{name}(*{list(map(str, arguments))}, **{plain})"
    commands = (
        baseline[1],
        [*VNPIPE, name, *arguments, *flags],
        make_python_command(f"import vnpipe; vnpipe.{call}"),
    )
    if (key := tuple(commands[0])) not in baseline_seconds:
        baseline_seconds[key] = measure_seconds(commands[0], output)
    reference_seconds = baseline_seconds[key]
    command_seconds, call_seconds = (measure_seconds(command, output) for command in commands[1:])
    print(
        f"| {title} | {baseline[0]} | {reference_seconds:.2f} | {command_seconds:.2f} "
        f"| {call_seconds:.2f} | {reference_seconds / command_seconds:.2f}x |",
        flush=True,
    )


def measure_extraction():
    for name, size in EXTRACTIONS:
        if re.search(pattern, title := f"extract {name} at {size}"):
            videos, out = prepare_source(name), get_store_path(name, size)
            baseline = make_script_baseline(videos, out, size)
            options = {"out": out, "size": size, "workers": WORKERS, "output": out}
            print_row(title, baseline, "extract", videos, **options)
            if name == "hockey":
                print_row(f"{title}, on Ray", baseline, "extract", videos, cluster=True, **options)


def measure_first_run():
    """The first run on a machine: `measure_seconds` empties Numba's cache too."""
    if re.search(pattern, title := "extract ten at 224, compiling"):
        videos, out = prepare_source("ten"), get_store_path("ten")
        with patch.dict(os.environ, NUMBA_CACHE_DIR=str(scratch_directory / "cache")):
            print_row(
                title,
                make_script_baseline(videos, out),
                "extract",
                videos,
                output=out,
                out=out,
                workers=WORKERS,
            )


def measure_store_commands():
    typer_baseline = "importing Typer", make_python_command("import typer")
    print_row("--help", typer_baseline, "--help", call="__doc__")
    print_row("datasets", typer_baseline, "datasets")
    for name, path in {"ten": get_store_path("ten"), "20000": get_store_path("20000", 32)}.items():
        plain = make_python_command(f"import zarr; zarr.open_group('{path}', mode='r')['label'][:]")
        print_row(
            f"info {name}",
            ("Zarr's labels", plain),
            "info",
            path,
            call=f"open_store('{path}').info()",
        )
    for name in "ten", "hockey":
        path, page = get_store_path(name), scratch_directory / "page.html"
        listing = "listing its files", ["find", path, "-type", "f", "-printf", "%s"]
        print_row(f"extract {name} again", listing, "extract", prepare_source(name), out=path)
        arrays = f"import zarr; root = zarr.open_group('{path}', mode='r'); "
        every_clip = "for n in range(root['label'].shape[0])"
        read_everything = (
            arrays + f"sum(root[k][n].size {every_clip} for k in root.attrs['features'])"
        )
        images = make_python_command(arrays + f"sum(root['keyframes'][n].size {every_clip})")
        print_row(
            f"verify {name}",
            ("Zarr reading it", make_python_command(read_everything)),
            "verify",
            path,
        )
        print_row(f"preview {name}", ("Zarr's keyframes", images), "preview", path, out=page)
        print_row(f"audit {name}", ("Zarr's keyframes", images), "audit", path)
        for suffix in "zarr", "zarr.zip", "h5":
            target = scratch_directory / f"copy.{suffix}"
            shell_command = [
                "sh",
                "-c",
                'cp -r "$0" "$1" && find "$1" -type f -exec sha256sum {} +',
            ]
            baseline = "cp, sha256sum", [*shell_command, path, target]
            print_row(f"copy {name} to {suffix}", baseline, "copy", path, target, output=target)


def measure_model_commands():
    """No peer does these jobs, so the baseline is what any PyTorch script costs to start."""
    torch_baseline = "importing PyTorch", make_python_command("import torch")
    print_row(
        "demo", torch_baseline, "demo", directory := scratch_directory / "demo", output=directory
    )
    for name, path in {
        "sixty": get_store_path("sixty", 112),
        "hockey": get_store_path("hockey"),
    }.items():
        for model in "violencenet", "fusion":
            out = scratch_directory / f"{model}-{name}"
            options = {"store": path, "out": out, "epochs": 2, "output": out}
            print_row(f"train {model} {name}", torch_baseline, "train", model, **options)
        print_row(
            f"evaluate {name}",
            torch_baseline,
            "evaluate",
            scratch_directory / f"violencenet-{name}",
            store=path,
        )
        options = {
            "store": path,
            "out": (out := scratch_directory / "table"),
            "epochs": 1,
            "output": out,
        }
        print_row(
            f"experiment ablation {name}", torch_baseline, "experiment", "ablation", **options
        )
    out = scratch_directory / "probe"
    print_row(
        "train probe ten",
        torch_baseline,
        "train",
        "probe",
        store=get_store_path("ten"),
        out=out,
        output=out,
    )
    run_path = scratch_directory / "violencenet-hockey"
    print_row("export", torch_baseline, "export", run_path)
    for name in "ten", "long", "1080p":
        if re.search(pattern, title := f"predict {name}"):
            videos = prepare_source(name)
            print_row(
                title,
                make_script_baseline(videos, scratch_directory / "flow.zarr"),
                "predict",
                run_path,
                videos,
            )


scratch_directory.mkdir(parents=True, exist_ok=True)
os.environ["VNPIPE_CACHE"] = str(scratch_directory / "cache")
if re.search(pattern, "kernel"):
    kernel.compare_sizes(data_directory / "hockey")
print("| Job | Baseline | Its seconds | Command | Python | Gain |\n|---|---|---|---|---|---|")
measure_first_run()
measure_extraction()
measure_store_commands()
measure_model_commands()
