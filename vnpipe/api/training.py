"""The public calls that audit stores and train models."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from vnpipe.api.arguments import (
    PathLike,
    open_run,
    require_train_extra,
    to_local_path,
    to_optional_path,
)
from vnpipe.api.stores import extract, open_store, open_stores
from vnpipe.console import Console, escape_line
from vnpipe.models.options import TrainOptions

if TYPE_CHECKING:
    from vnpipe.models.runs import Run
    from vnpipe.trainers.data.torch_dataset import Item, StoreDataset
    from vnpipe.trainers.experiments.tables import Experiment


def audit(store: PathLike | Iterable[PathLike]) -> dict[str, Any]:
    """Find duplicate clips, conflicting labels, split leakage and metadata shortcuts.

    Args:
        store: The path or URL of a store, or several. Clips are also compared across stores.

    Returns:
        The findings, as `vnpipe audit --json` prints them. `clips` and
        `clips_without_fingerprint` are counts. `duplicates`, `near_duplicates`, `opposite_labels`
        and `split_leaks` are lists of lists of clip ids. `shortcuts` has, for each store, the
        balanced accuracy of predicting the label from each metadata field alone.

    Raises:
        InputError: A store cannot be opened, or the `train` extra is not installed.
    """
    stores = open_stores(store)
    with require_train_extra():
        from vnpipe.trainers.data.audit import audit_stores

    return audit_stores(stores)


def torch_dataset(
    store: PathLike,
    features: str | Iterable[str] = "flow",
    *,
    split: str | None = None,
    transform: Callable[[Item], Any] | None = None,
    window_frames: int | None = None,
    stride_frames: int | None = None,
) -> StoreDataset:
    """Open a store as a map-style PyTorch dataset, which is safe in `DataLoader` workers.

    Args:
        store: The path or URL of the store.
        features: The features to read: a name, comma-separated names, or a list of names. Clips
            that lack one are skipped, with a warning.
        split: Use only the clips of this official split, such as `train`. Default: all clips.
        transform: A function that is applied to each item.
        window_frames: Serve windows of this many frames, which a plain `DataLoader` can batch. A
            clip's last window is padded. Default: whole clips, whose shapes differ with
            `--frames all`.
        stride_frames: The frames between the starts of two windows: a multiple of every feature's
            snippet length. Default: the largest such multiple up to `window_frames`.

    Returns:
        A dataset whose items are dictionaries with a tensor for each feature, and `label`,
        `length` (the frames without padding) and `clip_id`. Windows and `--frames all` clips also
        have `<feature>_timestamps`: each step's start in seconds, or NaN for padding. A window's
        `label` follows the clip's annotated time ranges, and is -1 if it is unknown.

    Raises:
        InputError: The store cannot be opened, no clip has `features` or is in `split`,
            `window_frames` or `stride_frames` is invalid, or the `train` extra is not installed.
    """
    with require_train_extra():
        from vnpipe.trainers.data.torch_dataset import StoreDataset

    return StoreDataset(open_store(store), features, split, transform, window_frames, stride_frames)


def train(
    model: str = "violencenet",
    store: PathLike | Iterable[PathLike] | None = None,
    *,
    out: PathLike | None = None,
    report_frames: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Train a model on one or more stores. The same call resumes an interrupted run.

    Args:
        model: `violencenet`, `fusion` or `probe`.
        store: The path or URL of a store, or several. Default: the only store in `features/`.
        out: The run directory. Default: a directory in `runs/`, named after the model and stores.
        report_frames: Embed frames of the worst misclassified clips in `report.html`. The run
            then contains footage.
        quiet: Print no messages or progress.
        **options: The training keywords below.

    Keyword Args:
        init_from: Probe only: `builtin`, or a probe that was trained from it. The probe then reads
            `action_embeddings`, and moves away from that head only as far as the labels justify.
        preset: ViolenceNet and fusion only: `tuned` (default), or `paper` for the published
            architecture and schedule.
        inputs: The features that the model reads: a list, or comma-separated names. ViolenceNet
            accepts `flow`, `pseudo_flow` and `rgb`. Fusion accepts `pseudo_flow`, `keyframes`,
            `envelope` and `spectrogram`, and the probe `flow` and `keyframes`. Both also accept
            stored embeddings, such as `siglip2`. Default: set by the model, preset and stores.
        size: ViolenceNet only: the frame height and width, in pixels, to downsample to. Default:
            56 on a CPU; on a GPU, 112 for `tuned` and 224 for `paper`; at most the stores' size.
        attention: ViolenceNet only: use the self-attention layer. Default: true.
        encoder: Probe and fusion only: a Hugging Face model name, `owner/model@revision`, or a
            model directory. If the stores have its embedding, that is read. Default: set by the
            model and preset.
        combine: Fusion only: how the audio and visual embeddings are combined, `concat` (default)
            or `add`.
        mapping: Fusion only: use the cross-modal autoencoder mapping. Default: true.
        correspondence: Fusion only: use `audio_label` and `visual_label` in the mapping loss.
            Default: true.
        balance: Fusion only: `weights` weights the loss by inverse class frequency, and `augment`
            oversamples the minority class with augmentation. Default: set by the model and preset.
        split: `official` uses the dataset's split, `grouped` keeps related clips in one fold, and
            `random` ignores groups. Default: `official` if the clips have an official split that
            fits `folds`, otherwise `grouped`.
        folds: The number of cross-validation folds. Default: 1, which trains one model and holds
            out the official test split, or about 20% of the clips.
        epochs: The maximum number of epochs. Default: set by the model and preset.
        batch_size: The number of clips per optimizer step. Default: set by the model and preset.
        lr: The peak learning rate. Default: set by the model and preset.
        seed: The seed for the folds, the initial weights, shuffling and augmentation. Default: 0.
        false_alarms_per_hour: Choose each fold's threshold for this many alarms in an hour of its
            non-violent validation footage, which must last `1 / false_alarms_per_hour` hours.
            Default: a raw score of 0.5; fusion tunes it for F1.
        device: `cuda`, `cuda:N`, `mps` or `cpu`. Default: the fastest available.
        cluster: Train the folds in parallel on a running Ray cluster. Default: false.
        address: The Ray cluster's `HOST:PORT`. It implies `cluster`. Default: `$RAY_ADDRESS`.

    Returns:
        The finished run, with its `path` and held-out `metrics`.

    Raises:
        InputError: An option is invalid, the stores lack a required feature or class, `out`
            contains a different run, or the `train` extra is not installed.
        VnpipeError: Training diverged, or one clip does not fit in the device's memory.
    """
    stores = open_stores(store)
    with require_train_extra():
        from vnpipe.reports.pages import write_run_report
        from vnpipe.trainers.training import RunSpec, train_runs

    if (initial_run := options.get("init_from")) is not None:
        options["init_from"] = open_run(initial_run).path
    spec = RunSpec(stores, to_optional_path(out), TrainOptions.from_keywords(model, **options))
    (run,) = train_runs([spec], Console(quiet))
    write_run_report(run, stores, with_frames=report_frames)
    return run


def experiment(
    name: str,
    store: PathLike | Iterable[PathLike] | None = None,
    *,
    out: PathLike | None = None,
    report_frames: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Experiment:
    """Train the runs for one of the papers' result tables. The same call resumes them.

    Args:
        name: `ablation` compares ViolenceNet's inputs, with and without attention.
            `cross-dataset` trains ViolenceNet on each store and tests it on the others. `fusion`
            compares single modalities, late fusion and feature fusion.
        store: The path or URL of a store, or several. Default: every store in `features/`, which
            for `fusion` must contain only one.
        out: The experiment directory. Default: a directory in `runs/`, named after the experiment
            and stores.
        report_frames: Embed frames of the worst misclassified clips in `report.html`. The
            experiment then contains footage.
        quiet: Print no messages or progress.
        **options: The training keywords of `train`, applied to every run. Those that the
            experiment varies are rejected: `inputs` and `attention` for `ablation`; `inputs`,
            `combine`, `mapping` and `correspondence` for `fusion`.

    Returns:
        The finished experiment, with its `path` and result `cells`.

    Raises:
        InputError: `name` or an option is invalid, the stores do not suit the experiment, `out`
            contains a different experiment, or the `train` extra is not installed.
        VnpipeError: Training diverged, or one clip does not fit in the device's memory.
    """
    stores = open_stores(store, allow_multiple_defaults=name != "fusion")
    with require_train_extra():
        from vnpipe.reports.pages import write_experiment_report
        from vnpipe.trainers.experiments import get_experiment_definition, run_experiment

    train_options = TrainOptions.from_keywords(get_experiment_definition(name).model, **options)
    result = run_experiment(name, stores, to_optional_path(out), train_options, Console(quiet))
    write_experiment_report(result, with_frames=report_frames)
    return result


def demo(folder: PathLike = "vnpipe-demo", *, quiet: bool = False) -> Run:
    """Generate a small synthetic dataset, extract its features, and train ViolenceNet on it.

    Args:
        folder: The output directory for `videos/`, `synthetic.zarr` and `run/`.
        quiet: Print no messages or progress.

    Returns:
        The finished run. Its metrics do not indicate accuracy on real footage.

    Raises:
        InputError: The directory is not writable, or the `train` extra is not installed.
    """
    from vnpipe.pipeline.synthetic import generate_synthetic_dataset

    with require_train_extra():
        import torch  # noqa: F401 (fail before extraction if it is missing)

    root = to_local_path(folder)
    Console(quiet).print_message(
        f"Generating synthetic clips in {escape_line(str(root))}. "
        "The results do not indicate accuracy on real footage."
    )
    generate_synthetic_dataset(root / "videos", clips_per_class=50)
    extraction = extract(root / "videos", out=root / "synthetic.zarr", size=112, quiet=quiet)
    return train("violencenet", extraction.store, out=root / "run", size=56, epochs=12, quiet=quiet)
