"""Rebuild the built-in detector's run from stores of `action_embeddings`.

python scripts/build_builtin.py STORE STORE...

The model card, in vnpipe/models/actions/builtin, lists the stores and how to extract them.
"""

import sys
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import torch
from huggingface_hub import constants
from transformers import AutoModel, AutoTokenizer

import vnpipe
from vnpipe.console import Console
from vnpipe.models.actions import BUILTIN_DIRECTORY, ActionConfig
from vnpipe.models.actions import head as columns
from vnpipe.models.actions.fitting import PriorScales, fit_head
from vnpipe.models.actions.head import ActionHead
from vnpipe.models.actions.stored_clips import ActionScorer, list_bags
from vnpipe.models.data.examples import list_examples
from vnpipe.models.runs import (
    FoldResult,
    NonViolentScores,
    Run,
    RunConfig,
    SourceStore,
    TrainingHistory,
    write_json,
)
from vnpipe.pipeline.extractors.actions import layout
from vnpipe.pipeline.extractors.actions.extractor import ActionExtractor
from vnpipe.trainers.data.training_footage import list_training_hashes, save_training_sketches
from vnpipe.trainers.folds.action_probe import SCHEDULE

VIOLENT_SCENES = [
    *("people fighting", "a street fight", "a person punching another person"),
    *("a person kicking another person", "a person pushing another person"),
    *("two people wrestling and grappling", "a violent brawl", "a person being beaten up"),
    *("a violent assault", "people hitting each other", "a man attacking another man"),
    *("a fist fight",),
]
OTHER_SCENES = [
    *("people walking", "people standing and talking", "people hugging", "people shaking hands"),
    *("people playing a sport", "people dancing", "a person exercising", "a person working"),
    *("people sitting", "a person running", "traffic on a street", "an empty place"),
    *("a crowd of people", "people shopping", "a person playing music", "a person pointing"),
    *("a person riding a bicycle", "a person doing chores", "a person standing still"),
    *("people waiting in a line", "people greeting each other", "people waving"),
    *("children playing", "people cheering", "a person carrying something"),
    *("a person climbing stairs", "a person cleaning", "a person cooking", "a person using a tool"),
    *("a person eating", "a person using a phone", "a person getting into a car", "a car driving"),
    *("a motorcycle", "an animal", "trees in the wind", "flashing lights", "a ball game"),
    *("a person swimming", "a person doing gymnastics", "a person lifting weights"),
    *("a person skating", "a person jumping", "a person throwing a ball"),
    *("a person swinging a racket", "a person riding a horse", "a close-up of a face"),
    *("a person washing or grooming",),
]
TEMPLATES = ["{}", "a photo of {}.", "cctv footage of {}."]

# Larger weights on the embeddings, or any on the other motion statistics, help on some datasets
# and harm on others.
SCALES = PriorScales(embedding=0.5, prompt_score=0.3, reversal=2, motion=0, bias=3)
INITIAL_PROMPT_WEIGHT = 0.3
STATIC_LOGIT = -8
TARGET_RECALL = 0.82


@torch.no_grad()
def embed_prompts(source):
    """Return each scene's text embedding, averaged over the templates."""
    tokenizer, model = (
        library_class.from_pretrained(source.model, revision=source.revision)
        for library_class in (AutoTokenizer, AutoModel)
    )
    texts = [form.format(scene) for scene in VIOLENT_SCENES + OTHER_SCENES for form in TEMPLATES]
    length = model.config.text_config.max_position_embeddings  # SigLIP was trained with padding
    inputs = tokenizer(texts, padding="max_length", max_length=length, return_tensors="pt")
    embeddings = torch.nn.functional.normalize(model.get_text_features(**inputs).pooler_output)
    return torch.nn.functional.normalize(embeddings.unflatten(0, (-1, len(TEMPLATES))).mean(1))


def create_prior_weights():
    weights = np.zeros(columns.DESCRIPTOR_SIZE, np.float32)
    weights[columns.PROMPT_SCORES], weights[columns.STATIC] = INITIAL_PROMPT_WEIGHT, STATIC_LOGIT
    return weights


def create_prior():
    """Return a head that has seen no footage: it adds the two encoders' prompt scores."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 600)
    extractor = ActionExtractor.from_environment()
    return ActionHead(
        image_prompts=embed_prompts(extractor.image_extractor.source).numpy(),
        video_prompts=embed_prompts(extractor.video_extractor.source).numpy(),
        is_violent_prompt=np.arange(len(VIOLENT_SCENES + OTHER_SCENES)) < len(VIOLENT_SCENES),
        weights=create_prior_weights(),
    )


def fit_stores(prior, stores, scales):
    bags = [
        replace(bag, dataset=clip.store_name)
        for clip in list_examples(stores)
        for bag in list_bags(prior, clip)
    ]
    return fit_head(prior, bags, scales)


def score_left_out_stores(prior, stores, scales=SCALES):
    """Return each store's clip scores, from a head that was fitted on the other stores."""
    heads = (
        fit_stores(prior, [other for other in stores if other is not store], scales)
        for store in stores
    )
    return [
        ActionScorer(head).score_clips(list_examples([store]), Console(quiet=True)).scores
        for head, store in zip(heads, stores, strict=True)
    ]


def choose_threshold(stores, score_groups):
    """Return the highest whole percentage at which the stores' mean recall is `TARGET_RECALL`."""
    thresholds = np.arange(1, 100) / 100
    recalls = [
        (scores[np.equal(store.labels, 1), None] >= thresholds).mean(axis=0)
        for store, scores in zip(stores, score_groups, strict=True)
    ]
    return float(thresholds[np.mean(recalls, axis=0) >= TARGET_RECALL].max())


def write_run(prior, stores, directory):
    """Fit a head on all clips of `stores`. Its threshold comes from their left-out scores."""
    config, clips = ActionConfig(initial_head=""), list_examples(stores)
    run = Run(
        directory,
        RunConfig(
            model_name="probe",
            description=str(config),
            model_config=msgspec.to_builtins(config),
            schedule=SCHEDULE,
            recipe=msgspec.structs.replace(stores[0].recipe, frames=layout.SAMPLES_PER_STEP),
            store_names=[store.name for store in stores],
            sources={store.name: SourceStore(store.recipe, store.digest) for store in stores},
            clips_digest="",
            split="grouped",
            fold_count=1,
            seed=0,
        ),
    )
    score_groups = score_left_out_stores(prior, stores)
    non_violent = [
        (clip.record.length * clip.record.frame_interval, round(score, 4))
        for clip, score in zip(clips, np.concatenate(score_groups).tolist(), strict=True)
        if clip.record.label == 0
    ]
    durations, peaks = zip(*non_violent, strict=True)
    fold = FoldResult(
        metrics={},
        threshold=choose_threshold(stores, score_groups),
        device="cpu in float32",
        parameter_count=len(prior.weights),
        frame_interval=layout.SAMPLE_INTERVAL_SECONDS,
        history=TrainingHistory(),
        training_video_hashes=list_training_hashes(run, clips),
        test_predictions=[],
        validation_predictions=[],
        non_violent_scores=NonViolentScores(sum(durations), sorted(peaks, reverse=True)),
    )
    directory.mkdir(parents=True, exist_ok=True)
    write_json(directory / "run.json", run.config)
    write_json(run.get_fold_path(1), fold)
    fit_stores(prior, stores, SCALES).write_file(run.get_weights_path(1))
    save_training_sketches(run, clips)
    return run


if __name__ == "__main__":
    write_run(
        create_prior(), [vnpipe.open_store(Path(name)) for name in sys.argv[1:]], BUILTIN_DIRECTORY
    )
