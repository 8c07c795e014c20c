"""The commands that use a trained run."""

import json
from pathlib import Path
from typing import Annotated

import typer

import vnpipe
from vnpipe.cli.common import (
    PARTIAL_FAILURE_STATUS,
    DatasetOption,
    DeviceOption,
    JsonFlag,
    RunArgument,
    StoresOption,
    create_argument,
    create_flag,
    create_option,
    print_and_exit,
)
from vnpipe.errors import InputError
from vnpipe.reports.text.detections import format_prediction_result
from vnpipe.reports.text.runs import format_evaluation_result

app = typer.Typer()

ThresholdOption = Annotated[
    float | None,
    create_option(
        "X",
        "The score that raises an alarm. Lower detects more, with more false alarms.",
        "the run's",
    ),
]
FalseAlarmsOption = Annotated[
    float | None,
    create_option(
        "X", "Choose the threshold for this rate, from 1/X hours of non-violent footage."
    ),
]
NonViolentOption = Annotated[
    list[str] | None,
    create_option(
        "PATH",
        "Your videos without violence, for --false-alarms-per-hour. Repeatable.",
        "the run's validation clips",
    ),
]
SourceFpsOption = Annotated[
    float | None, create_option("X", "The frame rate of videos that have none.", "25")
]
FeaturesOption = Annotated[
    str | None,
    create_option("A,B", "The plug-ins or local encoders that compute the run's stored features."),
]


@app.command()
def evaluate(
    run: RunArgument,
    store: StoresOption = None,
    videos: Annotated[
        str | None,
        create_option("PATH", "A directory of annotated long videos, or a CSV of time ranges."),
    ] = None,
    dataset: DatasetOption = None,
    threshold: ThresholdOption = None,
    false_alarms_per_hour: FalseAlarmsOption = None,
    non_violent: NonViolentOption = None,
    source_fps: SourceFpsOption = None,
    features: FeaturesOption = None,
    as_json: JsonFlag = False,
    device: DeviceOption = None,
) -> None:
    """Compute a run's metrics on stores or long videos. Training footage is excluded."""
    metrics = vnpipe.evaluate(
        run,
        store,
        videos=videos,
        dataset=dataset,
        threshold=threshold,
        false_alarms_per_hour=false_alarms_per_hour,
        non_violent=non_violent or (),
        source_fps=source_fps,
        features=features or (),
        device=device,
    )
    output = json.dumps(metrics, indent=2) if as_json else format_evaluation_result(metrics)
    print_and_exit(output, PARTIAL_FAILURE_STATUS if metrics.get("failures") else 0)


@app.command()
def predict(
    run: RunArgument,
    videos: Annotated[
        list[str],
        create_argument(
            "VIDEO", "Video files or directories, a stream URL, or - for standard input."
        ),
    ],
    as_json: JsonFlag = False,
    threshold: ThresholdOption = None,
    false_alarms_per_hour: FalseAlarmsOption = None,
    non_violent: NonViolentOption = None,
    crop: Annotated[
        str | None, create_option("X,Y,W,H", "Score only this region, in pixels.")
    ] = None,
    source_fps: SourceFpsOption = None,
    features: FeaturesOption = None,
    out: Annotated[
        Path | None,
        create_option(
            "DIRECTORY",
            "Save a ranked report, CSV files and subtitles. Run the command again to resume.",
        ),
    ] = None,
    cut: Annotated[
        bool, create_flag("--cut", "Also save each segment as a clip in --out.")
    ] = False,
    device: DeviceOption = None,
) -> None:
    """Detect violent segments in videos. For a live source, print each event as a JSON line."""
    if len(videos) == 1 and (videos[0] == "-" or "://" in videos[0]):
        if out or cut:
            raise InputError("--out and --cut are for files. A live source only prints events.")
        for event in vnpipe.watch(
            run,
            videos[0],
            threshold=threshold,
            false_alarms_per_hour=false_alarms_per_hour,
            non_violent=non_violent or (),
            crop=crop,
            source_fps=source_fps,
            features=features or (),
            device=device,
        ):
            print(json.dumps(event), flush=True)
        return
    detections = vnpipe.predict(
        run,
        videos,
        threshold=threshold,
        false_alarms_per_hour=false_alarms_per_hour,
        non_violent=non_violent or (),
        crop=crop,
        source_fps=source_fps,
        features=features or (),
        out=out,
        cut=cut,
        device=device,
    )
    if as_json:
        output = json.dumps([detection.as_json() for detection in detections], indent=2)
    else:
        output = format_prediction_result(detections, out)
    if all(detection.score is None for detection in detections):
        print_and_exit(output, InputError.exit_status)
    print_and_exit(
        output, PARTIAL_FAILURE_STATUS if any(detection.error for detection in detections) else 0
    )


@app.command()
def export(
    run: RunArgument,
    out: Annotated[
        Path | None, create_option("FILE", "The ONNX file to write.", "RUN/model.onnx")
    ] = None,
) -> None:
    """Export a ViolenceNet run's model to ONNX."""
    print_and_exit(str(vnpipe.export(run, out=out)))
