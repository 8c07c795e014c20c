import json
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import typer
from inline_jobs import run_cli_in_process
from synthetic_videos import CLI_COMMAND, make_panning_frames, run_cli_subprocess, write_video

from vnpipe import console
from vnpipe.cli import app
from vnpipe.detection.results import Detection, Span
from vnpipe.reports.text import runs as text
from vnpipe.reports.text.detections import format_detections


def test_the_readme_workflow_runs():
    for n in range(10):
        name = f"NonViolence/NV_{n}" if n % 2 else f"Violence/V_{n}"
        write_video(
            f"data/rlvs/Real Life Violence Dataset/{name}.mp4", make_panning_frames(3, seed=n)
        )
    steps = [
        ("extract --dataset rlvs --cluster", "features/rlvs.zarr: 10 clips, 0 failed"),
        ("train violencenet", "runs/violencenet-rlvs: 2 held-out clips"),
        ("info features/rlvs.zarr", "5 violent, 5 non-violent"),
        ("audit features/rlvs.zarr", "Sets of identical files: 0"),
    ]
    for command_line, expected in steps:
        result = run_cli_subprocess(*command_line.split())
        assert (result.returncode, expected in result.stdout) == (0, True), result.stderr
        assert not re.search("nanobind|Warning|Exception|Traceback", result.stderr)
    exit_status, output = run_cli_in_process("train", "violencenet")
    assert (exit_status, "metrics are unreliable" in output) == (0, True)
    metrics = json.loads(run_cli_subprocess("evaluate", "runs/violencenet-rlvs", "--json").stdout)
    assert (metrics["clips"], metrics["left_out_trained_on"]) == (2, 8)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("extract", "CSV manifest"),
        ("extract --dataset rlvs", "data/rlvs does not exist"),
        ("extract . --features flwo", "flwo is not a feature"),
        ("train violencenet", "features/ has no store"),
        ("info nothing.zarr", "does not exist"),
    ],
)
def test_wrong_usage_is_a_short_message_and_status_2(command_line, message):
    for name in "fight", "normal":
        Path(name).mkdir()
        Path(name, "a.mp4").write_text("never read")
    result = run_cli_subprocess(*command_line.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) <= 2


def test_train_lists_the_stores_when_there_are_several():
    for name in "a", "b":
        Path(f"features/{name}.zarr").mkdir(parents=True)
    assert "features/a.zarr, features/b.zarr" in run_cli_subprocess("train", "violencenet").stderr


def test_help_imports_nothing_heavy():
    script = "import sys, vnpipe.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"ray", "av", "cv2", "numba", "torch", "numpy", "zarr"} & set(modules)


def test_progress_counts_an_item_after_the_caller_has_processed_it(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(console.time, "perf_counter", lambda: now[0])
    for _ in console.Console().track_progress(range(2), 2, "Fold 1", "epochs"):
        now[0] += 5
    assert capsys.readouterr().err == "Fold 1: 2/2, 5.0 s each\n"


def test_help_explains_every_command_and_option():
    assert "...\n" not in run_cli_subprocess("--help").stdout.partition("Commands:")[2]
    for name, command in typer.main.get_command(app).commands.items():
        assert all(parameter.help for parameter in command.params), name
        options = [p for p in command.params if p.param_type_name == "option"]
        assert all(re.fullmatch("--[a-z0-9-]+", o) for p in options for o in p.opts), name


def test_the_version_is_the_changelogs_latest():
    changelog = Path(__file__).parents[2] / "CHANGELOG.md"
    latest = changelog.read_text().partition("## ")[2].split()[0]
    assert run_cli_subprocess("--version").stdout == f"vnpipe {latest}\n"


def test_a_video_without_segments_shows_its_highest_score():
    detection = Detection("a.mp4", 0.5, [Span(0, 2, 0.2), Span(1, 3, 0.6), Span(2, 4, 0.4)])
    assert "0.50 at most, under the threshold" in format_detections([detection])


@pytest.mark.parametrize("accuracy", [0.55, 0.9])
def test_audit_says_when_a_shortcut_matters(accuracy):
    kinds = "duplicates", "near_duplicates", "opposite_labels", "split_leaks"
    findings = {"clips": 99, "shortcuts": {"a": {"size": accuracy}}, **dict.fromkeys(kinds, ())}
    findings["clips_without_fingerprint"] = 0
    assert ("without detecting violence" in text.format_audit_findings(findings)) == (
        accuracy == 0.9
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [("info", "Stopped.\n"), ("copy", "Stopped. Run the command again to complete the copy.\n")],
)
def test_ctrl_c_promises_only_what_the_command_keeps(name, expected):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.zarr"
        arguments = [*CLI_COMMAND, name, url, *["b.zarr"] * (name == "copy")]
        with subprocess.Popen(arguments, stderr=subprocess.PIPE) as process, server.accept()[0]:
            time.sleep(0.3)  # until it waits for the response
            process.send_signal(signal.SIGINT)
            assert (process.wait(), process.stderr.read().decode()) == (1, expected)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_result_that_cannot_be_written_is_an_error():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*CLI_COMMAND, "--version"], stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr.count(b"\n")) == (1, 1)
