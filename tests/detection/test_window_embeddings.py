"""Embeddings of overlapping windows: their frames, their sharing and their memory."""

import weakref
from dataclasses import dataclass

import numpy as np
import pytest
from example_extractors import FrameIndices
from hypothesis import given
from hypothesis import strategies as st
from synthetic_videos import make_indexed_frames

from vnpipe.detection.sources.backlog import Backlog
from vnpipe.detection.sources.frames import Frame
from vnpipe.detection.windows.embeddings import EmbeddingModels, SequenceEmbedder
from vnpipe.errors import ClipError
from vnpipe.pipeline.media.video.source_frame import SourceFrame
from vnpipe.stores.catalog.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class HalvedFrames(FrameIndices):
    def prepare_frame(self, image):
        return image[::2, ::2].copy()


def generate_frames(count):
    for index, image in enumerate(make_indexed_frames(count)):
        source = SourceFrame(
            index, lambda: np.zeros((3, 1, 1), np.uint8), lambda image=image: image
        )
        yield Frame(index, index + 1, source.rgb, source=source)


def embed_windows(extractor, window_length, frames):
    """Yield each window's frame indices, and its steps."""
    models = EmbeddingModels(Recipe(window_length), {"indices": extractor})
    embedder = SequenceEmbedder(models, grid := models.create_grid(window_length))
    for window in grid.slide_windows(embedder.process_frames(frames)):
        yield [frame.start for frame in window], embedder.results.popleft()["indices"]


@given(
    frame_count=st.integers(1, 60),
    window_length=st.integers(2, 24),
    stride=st.integers(1, 12),
    overlap=st.integers(0, 3),
)
def test_each_step_has_the_frames_that_extraction_would_give_it(
    frame_count, window_length, stride, overlap
):
    extractor = FrameIndices(snippet_frames=stride + overlap, overlap=overlap, sampled_frames=2)
    covered_indices = set()
    for indices, steps in embed_windows(extractor, window_length, generate_frames(frame_count)):
        starts = range(0, max(1, len(indices) - overlap), stride)
        snippets = [indices[start : start + stride + overlap] for start in starts]
        expected = [[snippet[0], snippet[-1]] for snippet in snippets]
        assert np.array(steps)[: len(expected)].tolist() == expected
        assert len(indices) > min(frame_count, window_length) / 2
        covered_indices.update(indices)
    assert covered_indices == set(range(frame_count))


def test_windows_share_snippets_and_keep_the_source_of_only_one(monkeypatch):
    def track_frames():
        for frame in generate_frames(100):
            references.append(weakref.ref(frame.source))
            assert sum(reference() is not None for reference in references) <= 4 + 2
            yield frame

    def count_steps(self, frames):
        step_counts.append(len(frames))
        return decode_indices(self, frames)

    references, step_counts, decode_indices = [], [], FrameIndices.decode_indices
    monkeypatch.setattr(FrameIndices, "decode_indices", count_steps)
    assert len(list(embed_windows(FrameIndices(snippet_frames=4), 20, track_frames()))) == 8
    assert sum(step_counts) == 100 / 4


def test_a_queued_frame_has_only_its_prepared_image_and_gives_the_same_steps():
    extractor = HalvedFrames(snippet_frames=4)
    models = EmbeddingModels(Recipe(8), {"indices": extractor})
    frames = [
        frame._replace(source=models.reduce_frame(frame.source)) for frame in generate_frames(8)
    ]
    assert frames[0].count_source_bytes() == 24 * 32 * 3 + frames[0].rgb.nbytes
    ((_, steps),) = embed_windows(extractor, 8, frames)
    assert np.ravel(steps).tolist() == [2, 6]


def test_the_backlog_holds_few_full_resolution_frames():
    image, backlog = np.zeros((1080, 1920, 3), np.uint8), Backlog(1000)
    for index in range(100):
        backlog.put_frame(
            Frame(index, index + 1, None, source=SourceFrame(0, None, lambda: image)), 0
        )
    frames, dropped_count = backlog.take_items(0)
    assert (len(frames), dropped_count) == (21, 79)


def test_an_extractors_error_fails_the_video():
    extractor = FrameIndices(snippet_frames=4, fault="nan", faulty_index=6)
    with pytest.raises(ClipError, match="indices failed: the model returned NaN"):
        list(embed_windows(extractor, 8, generate_frames(8)))
