"""The usual script: OpenCV, the model's processor, Transformers, and one .npy for each video.

    python benchmarks/transformers_script.py ENCODER VIDEO_DIRECTORY OUTPUT_DIRECTORY [DEVICE]

It converts only the frames that it samples, and encodes each video in batches of 32 snippets.
"""

import itertools
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from transformers import AutoFeatureExtractor, AutoImageProcessor, AutoModel

MODELS = {
    "siglip2": "google/siglip2-base-patch16-224",
    "xclip": "microsoft/xclip-base-patch32",
    "whisper": "openai/whisper-tiny",
}
SNIPPET_FRAMES, BATCH_SIZE, SAMPLE_RATE = 16, 32, 16_000


def list_snippets(capture):
    frame_count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    starts = range(0, frame_count, SNIPPET_FRAMES)
    return [(start, min(start + SNIPPET_FRAMES, frame_count)) for start in starts]


def read_frames(path, sampled_count):
    """Yield each snippet's list of RGB frames."""
    capture = cv2.VideoCapture(path)
    for start, stop in list_snippets(capture):
        indices = np.linspace(start, stop - 1, sampled_count).round()
        if sampled_count == 1:
            indices = [(start + stop) // 2]
        frames = {}
        for index in range(start, stop):
            if not capture.grab():
                return
            if index in indices:
                frames[index] = cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB)
        yield [frames[index] for index in indices]


def read_audio(path):
    """Yield each snippet's mono samples."""
    capture = cv2.VideoCapture(path)
    command = ["ffmpeg", "-v", "error", "-i", path, "-ac", "1", "-ar", str(SAMPLE_RATE)]
    output = subprocess.run([*command, "-f", "f32le", "-"], capture_output=True).stdout
    samples = np.frombuffer(output, np.float32)
    samples_per_frame = SAMPLE_RATE / capture.get(cv2.CAP_PROP_FPS)
    for start, stop in list_snippets(capture):
        yield samples[round(start * samples_per_frame) : round(stop * samples_per_frame)]


def encode_snippets(snippets):
    if name == "whisper":
        inputs = processor(list(snippets), sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return model.encoder(inputs.input_features.to(device)).last_hidden_state.mean(1)
    frames = [frame for snippet in snippets for frame in snippet]
    pixels = processor(frames, return_tensors="pt").pixel_values.to(device)
    if name == "xclip":
        pixels = pixels.view(len(snippets), -1, *pixels.shape[-3:])
        return model.get_video_features(pixels).pooler_output
    return getattr(model, "get_image_features", model)(pixel_values=pixels).pooler_output.flatten(1)


name, video_directory, output_directory = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
device = next(iter(sys.argv[4:]), "cpu")
processor_type = AutoFeatureExtractor if name == "whisper" else AutoImageProcessor
processor = processor_type.from_pretrained(MODELS.get(name, name))
model = AutoModel.from_pretrained(MODELS.get(name, name)).eval().to(device)
output_directory.mkdir(parents=True, exist_ok=True)
for video_path in sorted(video_directory.rglob("*")):
    if video_path.suffix in (".avi", ".mp4"):
        if name == "whisper":
            steps = read_audio(video_path)
        else:
            steps = read_frames(video_path, 8 if name == "xclip" else 1)
        with torch.inference_mode():
            batches = itertools.batched(steps, BATCH_SIZE)  # noqa: B911
            embeddings = torch.cat([encode_snippets(batch).cpu() for batch in batches])
        np.save(output_directory / f"{video_path.stem}.npy", embeddings.numpy())
