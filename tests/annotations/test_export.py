import csv
import io
import os
import re
from pathlib import Path

import pytest
import soundfile
import zarr
from annotated_stores import STORE, extract_keyframes, import_text, write_long_videos, write_table
from hypothesis import given
from hypothesis import strategies as st
from synthetic_videos import SAMPLE_RATE, make_panning_frames, make_tone, write_video

import vnpipe
from vnpipe.pipeline.datasets.manifests.escaping import escape_cell, unescape_cell
from vnpipe.pipeline.datasets.text_tables import split_rows

NAMES = ["=1+1", 'a,"b"', "a\nb", "a\rb", "пример", " a", "~a", "a\\b", "'a", "a;=1", "#a", "%41"]
TEXTS = ["=SUM(A1)", "007", "1-2", "NA", "?", "@a", "TRUE", "1e5", "'a", "é", "12", "a\n=1", "-"]


def resave_like_excel(path):
    """Convert numbers and booleans, fail on a formula, and write semicolons."""

    def convert_cell(cell):
        assert not cell.startswith(tuple("=+-@\t\r"))
        return f"{float(cell):g}" if re.fullmatch(r"[\d.]+(e\d+)?", cell) else cell

    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        rows = [list(map(convert_cell, row)) for row in csv.reader(file)]
    with Path(path).open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)


def test_unusual_ids_and_text_survive_a_spreadsheet():
    for seed, name in enumerate([*NAMES, os.fsdecode(b"caf\xe9")]):
        write_video("a.mp4", make_panning_frames(3, seed=seed)).rename(f"{name}.mp4")
    Path("videos").mkdir()
    for path in list(Path().glob("*.mp4")):
        path.rename("videos" / path)
    _, store = extract_keyframes("videos")
    extract_keyframes("videos", "imported.zarr")
    arrays = zarr.open_group(STORE, mode="r+")
    arrays["category"][:], arrays["group"][:] = TEXTS, TEXTS[::-1]
    expected = vnpipe.verify(STORE, edits="keep").digest
    assert expected != store.digest

    resave_like_excel(vnpipe.export_annotations(STORE, "all.csv"))
    assert not vnpipe.import_annotations(STORE, "all.csv").changed
    vnpipe.import_annotations("imported.zarr", "all.csv")
    assert vnpipe.open_store("imported.zarr").digest == expected
    assert extract_keyframes("all.csv", "extracted.zarr")[1].digest == expected


@given(st.text(st.sampled_from("'%41=-;\n\r\t\" ?a\\\xa0e.")))
def test_any_text_survives_escaping(text):
    csv.writer(buffer := io.StringIO()).writerow([escape_cell(text), "end"])
    [(_, [cell, _])] = split_rows(buffer.getvalue(), ",")
    assert unescape_cell(cell) == text


def test_ranges_and_audio_files_survive():
    write_long_videos("a.mp4", "b.mp4")
    for name, frequency_hz in ("x", 500), ("y", 900):
        soundfile.write(f"{name}.wav", make_tone(10, frequency_hz=frequency_hz), SAMPLE_RATE)
    manifest = write_table(
        "path,label,start,end,start_frame,end_frame,audio,audio_label\n"
        "a.mp4,1,1.5,4,,,x.wav,1\na.mp4,0,1.5,4,,,y.wav,0\na.mp4,0,6,,,,,\n"
        "b.mp4,1,,,5,20,,\nb.mp4,0,,,,,x.wav,\n"
    )
    _, store = extract_keyframes(manifest)
    assert not vnpipe.import_annotations(STORE, manifest).changed
    import_text("path,start,end,audio,label\na.mp4,1.5,4,y.wav,1\n")
    with pytest.raises(vnpipe.InputError, match=r"line 2: .* may mean"):
        import_text("path,start,end,label\na.mp4,1.5,4,1\n")
    vnpipe.export_annotations(STORE, "all.csv")
    assert not vnpipe.import_annotations(STORE, "all.csv").changed
    _, extracted = extract_keyframes("all.csv", "b.zarr")
    assert extracted.labels.tolist() == [1, 1, 0, 1, 0]
    assert [(clip.clip_id, clip.source_hash, clip.audio_label) for clip in extracted.clips] == [
        (clip.clip_id, clip.source_hash, clip.audio_label) for clip in store.clips
    ]


def test_export_replaces_only_an_earlier_export(clips):
    extract_keyframes(clips)
    for name in "videos/fight/0.mp4", STORE, write_table("path,label\na.mp4,1\n"):
        with pytest.raises(vnpipe.InputError, match=r"ends in \.csv|is not an export"):
            vnpipe.export_annotations(STORE, name)
    vnpipe.export_annotations(STORE, "changes.csv", overwrite=True)
    edited = Path("changes.csv").read_text().replace("fight/0.mp4,1", "fight/0.mp4,0")
    assert "fight/0.mp4,1" in vnpipe.export_annotations(STORE, write_table(edited)).read_text()
    assert Path("changes.csv.bak").read_text() == edited


def test_an_export_away_from_the_videos_loses_nothing(clips):
    _, store = extract_keyframes(clips)
    vnpipe.export_annotations(STORE, "elsewhere/all.csv")
    result, updated = extract_keyframes("elsewhere/all.csv")
    assert (result.failures, updated.digest) == ({}, store.digest)
