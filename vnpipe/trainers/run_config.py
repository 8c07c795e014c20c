"""Building a run's run.json, which identifies its model, schedule and training data."""

from collections.abc import Sequence

import msgspec
import xxhash

from vnpipe.models.base import ModelInputs, TrainingPlan
from vnpipe.models.data.examples import Example, get_store_names
from vnpipe.models.data.windows import has_own_length
from vnpipe.models.options import SplitMethod, TrainOptions
from vnpipe.models.runs import RunConfig, SourceStore
from vnpipe.models.schedule import Schedule
from vnpipe.models.violencenet.preprocessing import get_required_features
from vnpipe.stores.catalog.recipe import Recipe
from vnpipe.stores.reader import Store
from vnpipe.trainers.data.fingerprints import count_missing_fingerprints
from vnpipe.trainers.data.splits import Fold, list_fold_examples


def build_run_config(
    options: TrainOptions,
    plan: TrainingPlan,
    recipe: Recipe,
    stores: Sequence[Store],
    split_method: SplitMethod,
    folds: Sequence[Fold],
) -> RunConfig:
    """Return the run's config. Its two digests prevent resuming on different data."""
    examples, store_names = list_fold_examples(folds), get_store_names(stores)
    subset_clips = [
        [(example.name, example.record.source_hash, example.record.label) for example in subset]
        for fold in folds
        for subset in fold.subsets
    ]
    return RunConfig(
        model_name=options.model,
        description=str(plan.config),
        model_config=msgspec.to_builtins(plan.config),
        schedule=_apply_schedule_options(plan.schedule, options),
        recipe=recipe,
        store_names=store_names,
        sources={
            name: SourceStore(store.recipe, store.digest)
            for name, store in zip(store_names, stores, strict=True)
        },
        clips_digest=_compute_digest(subset_clips),
        features_digest=_compute_digest(
            [_describe_inputs(plan.config, example) for example in examples]
        ),
        split=split_method,
        split_details={
            "held_out_share": sum(len(fold.test) for fold in folds) / len(folds) / len(examples),
            "left_out_copies": len({example for fold in folds for example in fold.dropped}),
            "clips_without_fingerprint": count_missing_fingerprints(examples),
        },
        fold_count=len(folds),
        seed=options.seed,
        false_alarms_per_hour=options.false_alarms_per_hour or msgspec.UNSET,
    )


def _apply_schedule_options(schedule: Schedule, options: TrainOptions) -> Schedule:
    return msgspec.structs.replace(
        schedule,
        epochs=options.epochs or schedule.epochs,
        batch_size=options.batch_size or schedule.batch_size,
        lr=options.lr or schedule.lr,
    )


def _describe_inputs(model_config: ModelInputs, example: Example) -> tuple[object, ...]:
    """Return the feature digests and metadata that the model reads of a clip, except its label."""
    record = example.record
    features = sorted(get_required_features(tuple(model_config.inputs), example.store))
    ranges = [(item.start, item.end, item.label) for item in record.annotations if item.is_range]
    return (
        *(record.digests[feature] for feature in features),
        *(record.length, record.frame_interval),
        *(record.audio, record.audio_label, record.visual_label),
        *(ranges if has_own_length(example) else ()),  # which label its windows
    )


def _compute_digest(values: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(values).encode())
