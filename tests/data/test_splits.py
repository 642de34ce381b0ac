import json
import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from captioner.cli.main import main
from captioner.config import Data
from captioner.data.dataset import load_splits, open_dataset
from captioner.data.splits import assign_splits
from captioner.encoders import patches
from captioner.encoders.cache import FeatureCache
from captioner.errors import InputError
from tests.tiny import make_tiny_flags


def load_named_splits(annotations, names):
    cache = FeatureCache(patches.ENCODER, "float32")
    return load_splits(Data(annotations=str(annotations)), names, cache)


def read_splits(annotations, **settings):
    dataset = open_dataset(Data(annotations=str(annotations), **settings))
    return {path.name: split for path, split in dataset.splits.items()}


def assign_numbered_images(numbers, seed=0):
    return assign_splits({Path(f"{n}.jpg"): f"{n}.jpg" for n in numbers}, ["val", "test"], seed)


@given(st.integers(6, 300), st.integers(0, 99))
def test_drawn_splits_have_valid_sizes_and_ignore_row_order(count, seed):
    splits = assign_numbered_images(range(count), seed)
    assert splits == assign_numbered_images(range(count)[::-1], seed)
    assert min(Counter(splits.values())[name] for name in ("val", "test")) >= 2
    assert count - len(splits) >= max(2, count / 2 - 1)


def test_a_tenth_is_drawn_and_added_images_move_no_other(monkeypatch):
    few, many = assign_numbered_images(range(1000)), assign_numbered_images(range(3000))
    assert all(70 < count < 130 for count in Counter(few.values()).values())
    assert few == {path: split for path, split in many.items() if int(path.stem) < 1000}
    assert few != assign_numbered_images(range(1000), seed=1)
    monkeypatch.setattr("captioner.data.splits.MAX_SPLIT_SIZE", 50)
    assert Counter(assign_numbered_images(range(1000)).values()) == {"val": 50, "test": 50}


@pytest.mark.parametrize(("given", "missing"), [("test", "val"), ("val", "test")])
def test_a_missing_split_comes_from_the_training_images(tmp_path, given, missing):
    rows = [f"{n}.jpg,a dog,{given if n < 5 else 'train'}\n" for n in range(50)]
    (tmp_path / "a.csv").write_text("image,caption,split\n" + "".join(rows))
    splits = read_splits(tmp_path / "a.csv")
    assert [name for name in splits if splits[name] == given] == [f"{n}.jpg" for n in range(5)]
    assert set(splits.values()) == {"train", given, missing}


def test_karpathy_format_with_no_test_split_keeps_all_its_training_images(write_edited_scenes):
    path = write_edited_scenes(lambda images: [x.update(split="train") for x in images[::10]])
    assert Counter(read_splits(path).values()) == {"train": 54, "val": 6}
    with pytest.raises(InputError, match="0 usable images in its test split"):
        load_named_splits(path, ["test"])


def test_flickr8k_lists_define_splits_and_an_unlisted_image_is_reported(tmp_path):
    names = {"train": "a.jpg", "dev": "b.jpg", "test": "c.jpg"}
    for split, name in names.items():
        (tmp_path / f"Flickr_8k.{split}Images.txt").write_text(f"{name}\r\n")
    tokens = "".join(f"{name}#0\tA dog\n" for name in [*names.values(), "ghost.jpg.1"])
    (path := tmp_path / "Flickr8k.token.txt").write_text(tokens)
    assert read_splits(path) == {"a.jpg": "train", "b.jpg": "val", "c.jpg": "test"}
    (problem,) = open_dataset(Data(annotations=str(path))).problems
    assert (str(problem), problem.is_fatal) == (
        f"{path}, line 4: ghost.jpg.1 is in no split.",
        False,
    )


def test_split_assignment_is_stable_across_releases():
    """Stored runs depend on it."""
    splits = {int(path.stem): split for path, split in assign_numbered_images(range(30)).items()}
    assert splits == {
        29: "val",
        8: "val",
        23: "test",
        0: "test",
        12: "test",
        18: "test",
        14: "test",
        22: "test",
        4: "test",
    }


def write_csv(directory, names):
    (directory / "a.csv").write_text("image,caption\n" + "".join(f"{n},a dog\n" for n in names))
    return directory / "a.csv"


@pytest.mark.parametrize("rules_version", [2, 3])
@pytest.mark.parametrize("seed", range(2))
def test_identical_files_follow_their_original_and_move_no_other(tmp_path, seed, rules_version):
    originals = [f"{n}.jpg" for n in range(60)]
    copies = {f"{n} (1).jpg": f"{n}.jpg" for n in range(40)}
    for name in [*originals, *copies]:  # equal in size, and different only in their last bytes
        (tmp_path / name).write_text(copies.get(name, name).rjust(2000))
    expected = read_splits(write_csv(tmp_path, originals), split_seed=seed)
    expected |= {copy: expected[original] for copy, original in copies.items()}
    path = write_csv(tmp_path, [*copies, *originals])
    assert read_splits(path, split_seed=seed, rules_version=rules_version) == expected


@pytest.mark.parametrize(
    ("settings", "is_grouped"),
    [({}, True), ({"near_duplicates": False}, False), ({"rules_version": 2}, False)],
)
def test_resized_copies_share_a_drawn_split(scenes, tmp_path, settings, is_grouped):
    originals = [shutil.copy(scenes.parent / f"{n}.png", tmp_path) for n in range(30)]
    copies = {f"{n} (1).jpg": f"{n}.png" for n in range(30)}
    for copy, original in copies.items():
        Image.open(tmp_path / original).resize((200, 150)).save(tmp_path / copy, quality=90)
    originals = [Path(path).name for path in originals]
    expected = read_splits(write_csv(tmp_path, originals))
    expected |= {copy: expected[original] for copy, original in copies.items()}
    path = write_csv(tmp_path, [*copies, *originals])
    by_name = read_splits(path, rules_version=1)
    assert by_name != expected
    assert read_splits(path, **settings) == (expected if is_grouped else by_name)


def test_splits_in_paths_apply_only_to_new_runs(tmp_path):
    expected = {f"{n}.jpg": ("test", "val", "train", "train")[n % 4] for n in range(40)}
    names = [f"images/{split}/{name}" for name, split in expected.items()]
    path = write_csv(tmp_path, names)
    assert read_splits(path) == expected
    drawn = assign_splits({Path(name): name for name in names}, ["val", "test"], seed=0)
    expected = {Path(name).name: drawn.get(Path(name), "train") for name in names}
    assert read_splits(path, rules_version=2) == expected


def test_duplicate_in_a_given_split_stays_there_and_is_reported(
    write_edited_scenes, scenes, tmp_path, capsys
):
    Image.open(scenes.parent / "2.png").save(tmp_path / "copy.jpg", quality=90)
    path = write_edited_scenes(lambda images: images[0].update(filename="copy.jpg"))
    load_named_splits(path, ["train", "val"])
    assert "copy.jpg" not in capsys.readouterr().err
    assert load_named_splits(path, ["train", "test"])["test"].paths[0].name == "copy.jpg"
    assert "2.png in train is a duplicate of" in capsys.readouterr().err


def test_split_json_matches_later_commands_for_any_training_seed(
    scenes, tmp_path, capsys, monkeypatch
):
    rows = [f"{scenes.parent}/{n}.png;一只猫在睡觉。\n" for n in range(60)]
    (csv_path := tmp_path / "photos.csv").write_text("Photo;Caption\n" + "".join(rows), "utf-8")
    monkeypatch.setattr(FeatureCache, "load_features", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(SystemExit, match="130"):
        main(["train", *make_tiny_flags(csv_path), "--config.seed=7", f"--workdir={tmp_path}/run"])
    assert "gives no val or test split" in capsys.readouterr().err
    record = json.loads((tmp_path / "run/split.json").read_text())

    csv_path.write_text("Photo;Caption\n" + "".join(rows[::-1]), "utf-8")
    for name, split in load_named_splits(csv_path, ["train", "val", "test"]).items():
        assert split.ids == record[name][::-1]
        assert split.references[0] == ["一只猫在睡觉。"]
