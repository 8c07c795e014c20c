"""The `audit`, `train`, `experiment` and `demo` commands."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import vnpipe
from vnpipe.cli.common import (
    AddressOption,
    ClusterFlag,
    DeviceOption,
    JsonFlag,
    StoresOption,
    create_argument,
    create_flag,
    create_option,
    print_and_exit,
)
from vnpipe.models.options import BalanceMethod, CombineMethod, Preset, SplitMethod
from vnpipe.reports.text.runs import (
    format_audit_findings,
    format_experiment_result,
    format_training_result,
)

app = typer.Typer()

_PRESET_DEFAULT = "set by the model and preset"

_OUT = create_option("DIRECTORY", "Output directory.", "a directory in runs/")
_INIT_FROM = create_option(
    "RUN", "`train probe` only: adapt `builtin`, or a probe that was trained from it."
)
_PRESET = create_option(None, "`paper` is the published architecture and schedule. It is slower.")
_SPLIT = create_option(
    None,
    "How clips are assigned to folds. `grouped` keeps related clips in one fold.",
    "official if the dataset has one, otherwise grouped",
)
_FOLDS = create_option("K", "Number of cross-validation folds. 1 trains a single model.")
_EPOCHS = create_option("N", "Maximum number of epochs.", _PRESET_DEFAULT)
_BATCH_SIZE = create_option("N", "Number of clips per optimizer step.", _PRESET_DEFAULT)
_LR = create_option("X", "Peak learning rate.", _PRESET_DEFAULT)
_SEED = create_option("N", "Random seed for the folds, the initial weights and augmentation.")
_FALSE_ALARMS = create_option(
    "X", "`train` only: choose the threshold for this rate on non-violent validation clips."
)
_INPUTS = create_option(
    "A,B",
    "Features that the model reads. ViolenceNet: flow, pseudo_flow, rgb. "
    "Probe: flow, keyframes. Fusion: pseudo_flow, keyframes, envelope, spectrogram. "
    "Both also take stored embeddings, such as siglip2.",
    _PRESET_DEFAULT,
    "--input",
)
_SIZE = create_option("PIXELS", "ViolenceNet only: downsample frames to this height and width.")
_ATTENTION = create_option(None, "ViolenceNet only: use the self-attention layer.", "on")
_ENCODER = create_option(
    "NAME", "Probe and fusion only: a stored embedding, or a Hugging Face model or directory."
)
_COMBINE = create_option(
    None, "Fusion only: how the audio and visual embeddings are combined.", "concat"
)
_MAPPING = create_option(None, "Fusion only: use the cross-modal autoencoder mapping.", "on")
_CORRESPONDENCE = create_option(
    None, "Fusion only: use audio_label and visual_label in the mapping loss.", "on"
)
_BALANCE = create_option(
    None,
    "Fusion only: balance the classes by loss weights, or by oversampling with augmentation.",
    _PRESET_DEFAULT,
)
_REPORT_FRAMES = create_flag(
    "--report-frames", "Embed frames of the worst misclassified clips in report.html."
)


@app.command()
def audit(
    stores: Annotated[
        list[str], create_argument("STORE", "Stores to audit. Clips are compared across them too.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Find duplicates, split leakage and metadata shortcuts."""
    findings = vnpipe.audit(stores)
    print_and_exit(json.dumps(findings, indent=2) if as_json else format_audit_findings(findings))


def _add_training_command[Result](
    name: str,
    summary: str,
    subject_argument: Any,
    api_function: Callable[..., Result],
    format_result: Callable[[Result], str],
) -> None:
    """Register `train` or `experiment`, which have the same options."""

    @app.command(name, help=f"{summary} Run it again to resume.")
    def run_command(
        subject: Annotated[str, subject_argument],
        store: StoresOption = None,
        out: Annotated[Path | None, _OUT] = None,
        init_from: Annotated[str | None, _INIT_FROM] = None,
        preset: Annotated[Preset, _PRESET] = "tuned",
        split: Annotated[SplitMethod | None, _SPLIT] = None,
        folds: Annotated[int, _FOLDS] = 1,
        epochs: Annotated[int | None, _EPOCHS] = None,
        batch_size: Annotated[int | None, _BATCH_SIZE] = None,
        lr: Annotated[float | None, _LR] = None,
        seed: Annotated[int, _SEED] = 0,
        false_alarms_per_hour: Annotated[float | None, _FALSE_ALARMS] = None,
        inputs: Annotated[list[str] | None, _INPUTS] = None,
        size: Annotated[int | None, _SIZE] = None,
        attention: Annotated[bool | None, _ATTENTION] = None,
        encoder: Annotated[str | None, _ENCODER] = None,
        combine: Annotated[CombineMethod | None, _COMBINE] = None,
        mapping: Annotated[bool | None, _MAPPING] = None,
        correspondence: Annotated[bool | None, _CORRESPONDENCE] = None,
        balance: Annotated[BalanceMethod | None, _BALANCE] = None,
        report_frames: Annotated[bool, _REPORT_FRAMES] = False,
        device: DeviceOption = None,
        cluster: ClusterFlag = False,
        address: AddressOption = None,
    ) -> None:
        result = api_function(
            subject,
            store,
            out=out,
            init_from=init_from,
            preset=preset,
            split=split,
            folds=folds,
            epochs=epochs,
            batch_size=batch_size,
            lr=lr,
            seed=seed,
            false_alarms_per_hour=false_alarms_per_hour,
            inputs=inputs,
            size=size,
            attention=attention,
            encoder=encoder,
            combine=combine,
            mapping=mapping,
            correspondence=correspondence,
            balance=balance,
            report_frames=report_frames,
            device=device,
            cluster=cluster,
            address=address,
        )
        print_and_exit(format_result(result))


_add_training_command(
    "train",
    "Train a model on one or more stores.",
    create_argument(
        "violencenet|fusion|probe",
        "The model: a 3D CNN, an audio-visual network, or a linear probe on a pretrained encoder.",
    ),
    vnpipe.train,
    format_training_result,
)
_add_training_command(
    "experiment",
    "Train the runs for one of the papers' result tables.",
    create_argument("ablation|cross-dataset|fusion", "The experiment to run."),
    vnpipe.experiment,
    format_experiment_result,
)


@app.command()
def demo(
    directory: Annotated[Path, create_argument("DIRECTORY", "Output directory.")] = Path(
        "vnpipe-demo"
    ),
) -> None:
    """Generate a synthetic dataset, extract it and train on it."""
    print_and_exit(format_training_result(vnpipe.demo(directory)))
