"""Directory layouts. No video is decoded, so most files have placeholder content."""

from pathlib import Path

import pytest
from synthetic_videos import make_panning_frames, write_video

from vnpipe import InputError
from vnpipe.console import Console
from vnpipe.pipeline.datasets import find_clips, get_public_dataset
from vnpipe.pipeline.datasets.listing import list_video_paths

# The expected label, group and split of each file.
LAYOUTS = {
    "hockey": {
        "data/fi1_xvid.avi": (1, "", ""),
        "data/FI2_XVID.AVI": (1, "", ""),
        "data/no238mpg_xvid.avi": (0, "", ""),
        "data/no65___xvid.avi": (0, "", ""),
    },
    "scfd": {
        "fight/fi001.mp4": (1, "https://a", ""),
        "fight/fi002.mp4": (1, "https://b", ""),
        "noFight/nofi001.mp4": (0, "https://a", ""),
        "noFight/nofi063.mp4": (0, "Cameras", ""),
    },
    "rlvs": {
        "Real Life Violence Dataset/Violence/V_1.mp4": (1, "", ""),
        "Real Life Violence Dataset/NonViolence/NV_1.avi": (0, "", ""),
    },
    "movies": {
        "Peliculas/fights/newfi1.avi": (1, "", ""),
        "Peliculas/fights/newfi2.avi": (1, "", ""),
        "Peliculas/noFights/4.mpg": (0, "", ""),
        "Peliculas/noFights/4 (1).mpg": (0, "", ""),
    },
    "violent-flows": {
        "movies/1/Violence/riot__Big_one__ann__a_cdefgh-jk.avi": (1, "a_cdefgh-jk", "fold1"),
        "movies/1/Violence/long_query__Big_one__ann__a_cd.avi": (1, "a_cdefgh-jk", "fold1"),
        "movies/2/NonViolence/crowd__Song__bob___bcdefghijk.avi": (0, "_bcdefghijk", "fold2"),
    },
    "rwf-2000": {
        "RWF-2000/train/Fight/-1l5_0.avi": (1, "-1l5", "train"),
        "RWF-2000/train/NonFight/-1l5_1.avi": (0, "-1l5", "train"),
        "RWF-2000/val/Fight/a_b_12.avi": (1, "a_b", "val"),
    },
    "airtlab": {
        "violence-detection-dataset/violent/cam1/7.mp4": (1, "violent/7", ""),
        "violence-detection-dataset/violent/cam2/7.mp4": (1, "violent/7", ""),
        "violence-detection-dataset/non-violent/cam1/7.mp4": (0, "non-violent/7", ""),
    },
    "mediaeval2015": {
        "data/ACCEDE00000.mp4": (0, "Film.mp4", "train"),
        "data/ACCEDE00001.mp4": (1, "Film.mp4", "train"),
        "data/MEDIAEVAL00000.mp4": (1, "", "test"),
    },
}
ANNOTATIONS = {
    "scfd": {
        "videos.txt": "https://a\nfi001: 0.1 - 0.2\nnofi001: 1 - 2\nhttps://b\nfi002: 3 - 4\n\n"
        "nofi062 - nofi076 : Cameras"
    },
    "mediaeval2015": {
        "annotations/ACCEDEviolence.txt": "id\tname\tviolence\n0\tACCEDE00000.mp4\t0\n"
        "1\tACCEDE00001.mp4\t1\n",
        "annotations/MEDIAEVALviolence.txt": "id\tname\tviolence\r\n0\tMEDIAEVAL00000\t1\r\n",
        "annotations/ACCEDEsets.txt": "id\tname\tset\n0\tACCEDE00000.mp4\t0\n",
        "shots-devset-nl.txt": "1\tACCEDE00000\n2\tACCEDE00001\n",
        "shots-testset-nl.txt": "3\tMEDIAEVAL00000.mp4\n",
        "ACCEDEdescription.xml": "<all><media><name>ACCEDE00000.mp4</name><movie>Film.mp4</movie>"
        "</media><media><name>ACCEDE00001.mp4</name><movie>Film.mp4</movie></media></all>",
    },
}


def create_files(root, files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(files[name] if isinstance(files, dict) else name)
    return root


def create_public_dataset(root, name):
    return create_files(create_files(root, list(LAYOUTS[name])), ANNOTATIONS.get(name, {}))


def find_labels(source, violent_names=()):
    return {clip.clip_id: clip.label for clip in find_clips(source, None, violent_names).clips}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("is_named", [True, False], ids=["named", "detected"])
@pytest.mark.parametrize("level", ["root", "parent", "child"])
def test_a_public_dataset_is_read_from_its_root_a_parent_or_a_child(source, name, is_named, level):
    root = create_public_dataset(source / "archive", name)
    child_directory = root / Path(next(iter(LAYOUTS[name]))).parts[0]
    start_directory = {"root": root, "parent": source, "child": child_directory}[level]
    dataset = find_clips(start_directory, get_public_dataset(name) if is_named else None, ())
    assert dataset.origin.dataset == name
    assert dataset.origin.credit
    assert {
        start_directory / clip.clip_id: (clip.label, clip.group, clip.split)
        for clip in dataset.clips
    } == {
        root / path: annotation
        for path, annotation in LAYOUTS[name].items()
        if (root / path).is_relative_to(start_directory)
    }


@pytest.mark.parametrize("name", ["rlvs", "hockey", "rwf-2000", "violent-flows"])
def test_a_duplicate_directory_in_the_archive_is_skipped(source, name):
    create_public_dataset(source, name)
    create_public_dataset(source / "real life violence situations", name)
    dataset = find_clips(source, None, ())
    assert sorted(clip.clip_id for clip in dataset.clips) == sorted(LAYOUTS[name])
    assert "second copy" in dataset.notes[0]


def test_directories_with_equal_names_and_different_content_are_both_kept(source):
    create_files(
        source,
        [
            f"{day}/{class_name}/1.mp4"
            for day in ("mon", "tue")
            for class_name in ("fight", "normal")
        ],
    )
    assert len(find_labels(source)) == 4


def test_class_directories_set_labels_and_splits(source):
    expected = {
        "Train/Violence/a.mp4": (1, "train"),
        "Train/Non Violence/a.mp4": (0, "train"),
        "validation/no_fight/sub/a.mp4": (0, "val"),
        "violence/test/normal/a.mp4": (0, "test"),
        "1_Fights/a.mp4": (1, ""),
        "firefighters/a.mp4": (-1, ""),
    }
    dataset = find_clips(create_files(source, list(expected)), None, ())
    assert {clip.clip_id: (clip.label, clip.split) for clip in dataset.clips} == expected
    assert "--violent" in dataset.notes[0]


def test_numbered_clips_are_not_detected_as_a_public_dataset(source):
    create_files(
        source,
        [
            f"{class_name}/{index}.mp4"
            for class_name in ("fights", "noFights")
            for index in range(9)
        ][8:],
    )
    create_files(source, ["fights/1.mp4"])
    assert find_clips(source, None, ()).origin.dataset == "folders"


def test_violent_option_selects_the_violent_directories(source):
    create_files(source, ["Pelea/a.mp4", "paseo/a.mp4"])
    assert find_labels(source, ["pelea"]) == {"Pelea/a.mp4": 1, "paseo/a.mp4": 0}
    with pytest.raises(InputError, match=r"peleas.*Pelea, paseo"):
        find_labels(source, ["peleas"])


@pytest.mark.parametrize(
    "expected",
    [
        {"kick": 1, "Fights": 1, "normal": 0, "unsure": -1, "misc": -1},
        {"kick": 1, "hug": 0, "to_review": -1, "kick/unsure": -1, "train": -1},
        {"site/kick": 1, "site/hug": 0, "site": -1},
    ],
)
def test_violent_option_leaves_ambiguous_directories_unlabeled(source, expected):
    expected = {f"{directory}/a.mp4": label for directory, label in expected.items()}
    assert find_labels(create_files(source, list(expected)), ["kick"]) == expected


@pytest.mark.parametrize(
    ("name", "moved_path", "expected"),
    [
        ("hockey", "data/normal/fi9_xvid.avi", (0, "")),
        ("hockey", "unsure/fi9_xvid.avi", (-1, "")),
        ("hockey", "test/fi9_xvid.avi", (1, "test")),
        ("rlvs", "Real Life Violence Dataset/test/Violence/V_9.mp4", (1, "test")),
        ("rlvs", "Real Life Violence Dataset/normal/V_9.mp4", (0, "")),
        ("rlvs", "Real Life Violence Dataset/misc/V_9.mp4", (-1, "")),
        ("mediaeval2015", "fight/ACCEDE00009.mp4", (1, "")),
    ],
)
def test_class_and_split_directories_override_a_detected_dataset(
    source, name, moved_path, expected
):
    dataset = find_clips(create_files(create_public_dataset(source, name), [moved_path]), None, ())
    assert dataset.origin.dataset == name
    assert {clip.clip_id: (clip.label, clip.split) for clip in dataset.clips} == {
        **{path: (label, split) for path, (label, _, split) in LAYOUTS[name].items()},
        moved_path: expected,
    }
    assert dataset.notes[0].startswith("Your directories override")
    assert moved_path in dataset.notes[0]


def test_a_directory_named_for_a_whole_dataset_is_not_a_class(source):
    create_public_dataset(source / "violence", "hockey")
    assert sorted(find_labels(source).values()) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "paths",
    [
        ["train/Fight/clip_1.avi", "val/NonFight/clip_camera_2.avi"],
        ["violent/cam1/1.mp4", "non-violent/cam2/1.mp4"],
        ["fight/door001_x264.mp4", "normal/door002_x264.mp4"],
        ["Violence/site__cam__day__1.avi", "NonViolence/site__cam__day__2.avi"],
    ],
)
def test_a_common_layout_is_not_detected_as_a_public_dataset(source, paths):
    dataset = find_clips(create_files(source, paths), None, ())
    assert (dataset.origin.dataset, dataset.origin.credit) == ("folders", "")
    assert {clip.clip_id: clip.label for clip in dataset.clips} == {paths[0]: 1, paths[1]: 0}


def test_rwf_2000_is_detected_by_its_youtube_ids_in_any_directory(source):
    create_files(source, ["train/Fight/aB3-dEf_hIk_0.avi", "val/NonFight/x_1.avi"])
    assert find_clips(source, None, ()).origin.forbids_sharing


def test_videos_are_detected_by_content_and_skipped_files_are_reported(source, capsys):
    for name in "fight/a.insv", "fight/b":
        write_video(source / name, make_panning_frames(4), format="mp4")
    create_files(source, ["fight/notes.txt", "fight/c.bin", "fight/Thumbs.db"])
    note = "Skipping 2 files with no video: fight/c.bin, fight/notes.txt."
    assert find_labels(source) == {"fight/a.insv": 1, "fight/b": 1}
    assert find_clips(source, None, ()).notes == [note]
    assert list_video_paths(source, Console()) == [source / "fight/a.insv", source / "fight/b"]
    assert capsys.readouterr().err == note + "\n"


def test_a_directory_of_numbered_frames_is_one_clip(source):
    directories = ["fight/one", "normal/two", "normal/video", "calm"]
    create_files(
        source, [f"{directory}/img_{index}.jpg" for directory in directories for index in (1, 2)]
    )
    create_files(source, ["normal/video.mp4"])
    assert find_labels(source) == {"fight/one": 1, "normal/two": 0, "normal/video.mp4": 0}
    assert list_video_paths(source / "fight/one") == [source / "fight/one"]


def test_a_layout_error_states_the_expected_and_actual_contents(source):
    with pytest.raises(InputError, match=r"1 \.zip file.*unpack"):
        find_labels(create_files(source, ["archive.zip"]))
    with pytest.raises(InputError, match=r"(?s)expected Violence/V_<N>.*1 video: other/a\.mp4"):
        find_clips(create_files(source, ["other/a.mp4"]), get_public_dataset("rlvs"), ())


def test_a_parent_of_several_datasets_requires_the_dataset_option(source):
    create_public_dataset(source / "a", "hockey")
    create_public_dataset(source / "b", "rlvs")
    with pytest.raises(InputError, match="several datasets: hockey, rlvs"):
        find_labels(source)
    assert len(find_clips(source, get_public_dataset("RLVS"), ()).clips) == 2


def test_all_real_scfd_clips_have_a_group(real_data):
    clips = find_clips(real_data / "scfd", None, ()).clips
    assert len(clips) == 195
    assert all(clip.group for clip in clips)
