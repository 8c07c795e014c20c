"""The fusion model's config and its two presets."""

from collections.abc import Sequence
from copy import replace
from pathlib import Path

from msgspec import field

from vnpipe.console import Console, format_names
from vnpipe.errors import InputError
from vnpipe.execution.devices import Device
from vnpipe.models.base import InputPipeline, TrainingPlan
from vnpipe.models.data.examples import Example, get_first_example, require_features
from vnpipe.models.encoders.config import EncoderConfig
from vnpipe.models.encoders.encoder import Encoder, encode_examples
from vnpipe.models.encoders.run_files import list_run_files
from vnpipe.models.encoders.stored_features import StoredEmbeddings
from vnpipe.models.fusion.network import FusionArchitecture, FusionNetwork
from vnpipe.models.fusion.preprocessing import AUDIO_INPUTS, VISUAL_INPUTS, FusionPipeline
from vnpipe.models.options import TrainOptions
from vnpipe.models.schedule import Schedule
from vnpipe.pipeline.extractors.encoders.files import ALEXNET, find_encoder
from vnpipe.stores.reader import Store

DEFAULT_ENCODER = "timm/mobilenetv3_small_100.lamb_in1k"
ARCHITECTURES = {
    "paper": FusionArchitecture(
        input_grid_size=6,
        kernel_size=3,
        filter_count=256,
        output_grid_size=4,
        lstm_size=128,
        latent_size=2048,
        is_regularized=False,
    ),
    "tuned": FusionArchitecture(
        input_grid_size=2,
        kernel_size=1,
        filter_count=64,
        output_grid_size=1,
        lstm_size=32,
        latent_size=32,
        is_regularized=True,
    ),
}
_SCHEDULES = {
    "paper": Schedule(
        epochs=50,
        batch_size=16,
        lr=1e-5,
        weight_decay=0,
        lr_decay="halving",
        class_balance="1:16",
        early_stopping_epochs=10,
        tunes_threshold=True,
    ),
    "tuned": Schedule(
        epochs=20,
        batch_size=16,
        lr=3e-3,
        weight_decay=0.1,
        lr_decay="one_cycle",
        class_balance="weights",
        early_stopping_epochs=20,
        tunes_threshold=True,
    ),
}
_IMAGE_INPUTS = VISUAL_INPUTS + AUDIO_INPUTS
_AUGMENTED_COPY_COUNT = 3


class FusionConfig(EncoderConfig, frozen=True, kw_only=True):
    preset: str
    inputs: Sequence[str]
    combination: str = field(name="combine")  # "concat" or "add"
    has_mapping: bool = field(name="mapping")
    uses_correspondence: bool = field(name="correspondence")
    copy_count: int = field(name="copies")  # of each training clip, including the original
    visual_channels: int = 0  # 0 without visual inputs
    audio_channels: int = field(name="audio_width", default=0)  # 0 without audio inputs

    step_count = 1

    def __str__(self) -> str:
        details = ", ".join(self.inputs)
        if self.visual_channels and self.audio_channels:
            details += f"; {self.combination}{'' if self.has_mapping else ', no mapping'}"
        return f"{self.preset} fusion on {self.source_description} ({details})"

    def build_network(self) -> FusionNetwork:
        return FusionNetwork(
            ARCHITECTURES[self.preset],
            self.visual_channels,
            self.audio_channels,
            adds_embeddings=self.combination == "add",
            has_mapping=self.has_mapping,
            uses_correspondence=self.uses_correspondence,
        )

    def validate_store(self, store: Store) -> None:
        self.require_inputs(store, self.inputs)

    def build_pipeline(
        self, examples: Sequence[Example], run_directory: Path, device: Device, console: Console
    ) -> InputPipeline:
        config = self if examples else replace(self, copy_count=1)  # scoring does not augment
        pipeline = _create_pipeline(config, self.load_encoder(run_directory, device))
        encode_examples(pipeline, examples, console)
        return pipeline


def plan_training(options: TrainOptions, stores: Sequence[Store], is_cpu: bool) -> TrainingPlan:
    """Return the plan for `options`. One clip is encoded, to measure the channel counts."""
    options.reject_unsupported_options(
        "fusion", "preset", "inputs", "encoder", "combine", "mapping", "correspondence", "balance"
    )
    embeddings = StoredEmbeddings(stores)
    visual_inputs, audio_inputs, encoder_name = _choose_inputs(options, embeddings)
    notes = embeddings.describe_unused(options, visual_inputs | audio_inputs)
    if audio_inputs and (reason := describe_missing_audio(stores)):
        if not visual_inputs:
            raise InputError(f"{reason}, so an audio-only model cannot be trained.")
        audio_inputs = set()
        notes.append(f"{reason}, so the model uses only its visual inputs.")
    inputs, is_multimodal = visual_inputs | audio_inputs, bool(visual_inputs and audio_inputs)
    require_features(stores[0], inputs)

    specs = embeddings.select_specs(inputs)
    image_inputs = [name for name in _IMAGE_INPUTS if name in inputs]
    default_encoder = ALEXNET if options.preset == "paper" else DEFAULT_ENCODER
    files = find_encoder(encoder_name or default_encoder) if image_inputs else None
    config = FusionConfig.from_sources(
        files,
        specs,
        preset=options.preset,
        inputs=image_inputs + [spec.name for spec in specs],
        combination=options.combine or "concat",
        has_mapping=is_multimodal and options.mapping is not False,
        uses_correspondence=options.correspondence is not False,
        copy_count=1 + _AUGMENTED_COPY_COUNT * (options.balance == "augment"),
    )
    pipeline = _create_pipeline(config, Encoder(files, Device.from_name("cpu")) if files else None)
    clip = pipeline.read_clip(get_first_example(stores[0], inputs))
    visual_channels, audio_channels = (
        clip[modality].shape[-1] if modality in clip else 0 for modality in ("visual", "audio")
    )
    config = replace(config, visual_channels=visual_channels, audio_channels=audio_channels)
    schedule = _SCHEDULES[options.preset]
    if options.balance:
        is_augmented = options.balance == "augment"
        schedule = replace(schedule, class_balance="oversample" if is_augmented else "weights")
    return TrainingPlan(config, schedule, list_run_files(files), notes)


def get_default_inputs(preset: str) -> tuple[str, ...]:
    return ("pseudo_flow", "envelope") if preset == "paper" else (*VISUAL_INPUTS, "envelope")


def describe_missing_audio(stores: Sequence[Store]) -> str:
    """Return why the audio branch cannot be trained, or "" if both classes have audio."""
    labels = {clip.label for store in stores for clip in store.clips if clip.audio == "present"}
    if labels >= {0, 1}:
        return ""
    class_name = "non-violent " if 1 in labels else "violent " if 0 in labels else ""
    return f"No {class_name}clip of {format_names([store.name for store in stores])} has audio"


def _choose_inputs(
    options: TrainOptions, embeddings: StoredEmbeddings
) -> tuple[set[str], set[str], str | None]:
    """Return the visual inputs, the audio inputs, and the requested encoder of their images."""
    inputs, encoder_name = embeddings.parse_request(options, _IMAGE_INPUTS, _IMAGE_INPUTS)
    audio_features = {
        *AUDIO_INPUTS,
        *(name for name, spec in embeddings.specs.items() if spec.media == "audio"),
    }
    if options.inputs:
        return inputs - audio_features, inputs & audio_features, encoder_name
    preset_inputs = set(get_default_inputs(options.preset))
    preset_visual, preset_audio = preset_inputs - audio_features, preset_inputs & audio_features
    if encoder_name or (options.preset == "paper" and not inputs):
        return preset_visual, preset_audio, encoder_name
    visual = inputs - audio_features or {*embeddings.choose_defaults("video", [*preset_visual])}
    audio = inputs & audio_features or {*embeddings.choose_defaults("audio", [*preset_audio])}
    if not inputs and embeddings.can_add_input(visual, "pseudo_flow"):
        visual.add("pseudo_flow")  # an embedding of one frame shows no motion
    if visual | audio == preset_inputs:
        return visual, audio, None
    # A store that was extracted for its embeddings may lack the other modality.
    visual, audio = (names if embeddings.count_clips(names) else set() for names in (visual, audio))
    return (visual, audio, None) if visual or audio else (preset_visual | inputs, set(), None)


def _create_pipeline(config: FusionConfig, encoder: Encoder | None) -> FusionPipeline:
    return FusionPipeline(
        encoder,
        config.inputs,
        config.embedding_specs,
        grid_size=ARCHITECTURES[config.preset].input_grid_size,
        is_tuned=config.preset == "tuned",
        copy_count=config.copy_count,
        visual_channels=config.visual_channels,
    )
