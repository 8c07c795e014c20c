"""The docs' examples, and the structure of the package."""

import ast
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile
import typer
from inline_jobs import run_cli_in_process
from synthetic_videos import (
    SAMPLE_RATE,
    extract_and_open,
    make_panning_frames,
    make_tone,
    write_class_directories,
    write_video,
)

import vnpipe
from vnpipe.cli import app

ROOT = Path(__file__).parent.parent
LAYERS = [  # lowest first; modules at the top level are below them all
    "execution",
    "stores",
    "pipeline",
    "models",
    "trainers",
    "detection",
    "reports",
    "api",
    "cli",
]


def run_shell_line(line):
    """Run `line` in a shell, or in this process if it would import PyTorch again."""
    if re.match("vnpipe (train|evaluate|predict|export) ", line):
        exit_status, output = run_cli_in_process(*shlex.split(line, comments=True)[1:])
    else:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PATH": path}
        result = subprocess.run(["sh", "-ec", line], env=environment, capture_output=True)
        exit_status, output = result.returncode, result.stderr.decode()
    assert exit_status == 0, output


def test_the_examples_in_the_docs_run(blank_curves):
    write_class_directories(Path("videos"), frames=4)
    text = "".join(
        (ROOT / "docs" / name).read_text() for name in ("guide.md", "reference/store-format.md")
    )
    for language, example in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if file_name := re.match(r"# (\S+\.py)\n", example):
            assert example.count("\n") < 25
            Path(file_name[1]).parent.mkdir()
            Path(file_name[1]).write_text(example)
        elif language == "python":
            exec(example, {"__name__": "__main__"})
        else:
            for line in example.replace("\\\n", "").splitlines():
                run_shell_line(line)

    store = vnpipe.open_store("features/videos.zarr")
    corrected = store.clips[store.clip_ids.index("normal/0.mp4")]
    assert (corrected.label, corrected.category) == (1, "push")
    assert store.digest == vnpipe.open_store("shared.zarr.zip").digest
    assert store.complete_features[-2:] == ("mean_color", "motion")
    expected_color = store.read("rgb", 0)[2].mean((1, 2))
    np.testing.assert_allclose(store.read("mean_color", 0), [expected_color], atol=2)


def test_every_other_command_in_the_docs_parses():
    """These need a camera, a cluster or a whole dataset, so they are only parsed."""
    text = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
    lines = re.findall(r"^    (?:.* )?vnpipe (.*)", text, re.MULTILINE)
    assert len(lines) > 10
    commands = typer.main.get_command(app).commands
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        commands[name].make_context(name, arguments)


def test_the_manifest_in_the_docs_gives_the_clips_that_it_names():
    example = re.search(r"```csv\n(.*?)```", (ROOT / "docs/datasets.md").read_text(), re.DOTALL)[1]
    Path("clips.csv").write_text(example)
    write_video("cam1/monday.mp4", make_panning_frames(32), rate=2)
    write_video("cam2/tuesday.mp4", make_panning_frames(6), rate=2)
    soundfile.write("cam1/monday.wav", make_tone(16), SAMPLE_RATE)
    assert [
        (c.clip_id, c.label, c.length, c.audio) for c in extract_and_open("clips.csv")[1].clips
    ] == [
        ("cam1/monday.mp4#t=12,15", 1, 6, "present"),
        ("cam2/tuesday.mp4", 0, 6, "absent"),
    ]


def list_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def get_layer_index(package):
    return LAYERS.index(package) if package in LAYERS else -1


def test_no_import_points_to_a_higher_layer():
    paths = set((ROOT / "vnpipe").rglob("*.py")) - set(ROOT.glob("vnpipe/__*.py"))
    upward_imports = [
        f"{path.relative_to(ROOT)} imports {module}"
        for path in sorted(paths)
        for module in list_imported_modules(path)
        if module.startswith("vnpipe.")
        and get_layer_index(module.split(".")[1]) > get_layer_index(path.relative_to(ROOT).parts[1])
    ]
    assert upward_imports == []


def test_the_api_reference_matches_the_docstrings(capsys):
    script = ROOT / "scripts/generate_api_reference.py"
    runpy.run_path(script, run_name="__main__")
    actual = capsys.readouterr().out
    assert actual == (ROOT / "docs/reference/api.md").read_text(), f"regenerate with {script.name}"


def test_relative_links_in_the_docs_resolve():
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"):
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
