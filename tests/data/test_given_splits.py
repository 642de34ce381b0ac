"""Splits that the annotations or the image paths define."""

import io
import json
import tarfile

import pytest

from captioner.data.readers import (
    apply_path_splits,
    locate_files,
    read_annotations,
    read_references,
)
from captioner.errors import InputError


def resolve_splits(source, **options):
    annotations = read_annotations(source, **options)
    examples = apply_path_splits(annotations.examples, locate_files(annotations))
    return {example.captions[0]: example.split for example in examples if example.captions}


def write_csv(directory, names):
    (directory / "a.csv").write_text("image,caption\n" + "".join(f"{x},{x}\n" for x in names))
    return directory / "a.csv"


def write_csv_of_base_names(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    rows = "".join(f"{name.rpartition('/')[2]},{name}\n" for name in names)
    (directory / "a.csv").write_text("image,caption\n" + rows)
    return directory / "a.csv"


def write_coco(directory, names):
    images = [{"id": id, "file_name": name} for id, name in enumerate(names)]
    captions = [{"image_id": id, "caption": name} for id, name in enumerate(names)]
    (directory / "a.json").write_text(json.dumps({"images": images, "annotations": captions}))
    return directory / "a.json"


def write_sidecars(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
        (directory / name).with_suffix(".txt").write_text(name)
    return directory


def write_shard(directory, names):
    with tarfile.open(directory / "0.tar", "w") as archive:
        for name in names:
            for member in map(tarfile.TarInfo, (name, name.replace(".jpg", ".txt"))):
                member.size = len(name)
                archive.addfile(member, io.BytesIO(name.encode()))
    return directory / "0.tar"


@pytest.mark.parametrize(
    "write", [write_csv, write_csv_of_base_names, write_coco, write_sidecars, write_shard]
)
@pytest.mark.parametrize(
    "expected",
    [
        {"images/train/a.jpg": "train", "images/val/b.jpg": "val", "images/test/c.jpg": "test"},
        {"train/a.jpg": "train", "val2017/b.jpg": "val"},
        {"coco_train/a.jpg": "train", "Test Images/b.jpg": "test"},
        {"VizWiz_train_1.jpg": "train", "VizWiz_val_1.jpg": "val"},
        # A class that is named like a split is not one.
        {"train/dog/a.jpg": "train", "test/train/b.jpg": "test"},
        {"train/a.jpg": "", "dog/b.jpg": ""},
        {"bullet_train/a.jpg": "", "test_tube/b.jpg": "", "dog/c.jpg": ""},
        # Other directories are training data only if none is named train.
        {"dogs/a.jpg": "train", "test/b.jpg": "test"},
        {"train/a.jpg": "train", "test/b.jpg": "test", "extra/c.jpg": ""},
        {"val2014/a.jpg": "", "val2014/b.jpg": ""},
    ],
)
def test_paths_define_splits_in_every_reader(tmp_path, write, expected):
    assert resolve_splits(write(tmp_path, list(expected))) == expected


def test_directories_that_all_images_share_are_ignored(tmp_path):
    expected = {f"{tmp_path}/test/{split}/a.jpg": split for split in ("train", "val")}
    assert resolve_splits(write_csv(tmp_path, expected)) == expected


def test_split_column_takes_precedence_over_paths(tmp_path):
    rows = "image,caption,split\ntrain/a.jpg,a,Test.\ntest/b.jpg,b,train2017\ntest/c.jpg,c,\n"
    (path := tmp_path / "a.csv").write_text(rows)
    assert resolve_splits(path) == {"a": "test", "b": "train", "c": ""}


def test_legacy_rules_apply_only_exact_top_level_directories(tmp_path):
    write_sidecars(tmp_path, ["images/test/a.jpg", "train/b.jpg", "val2017/c.jpg"])
    examples = read_annotations(tmp_path, legacy=True).examples
    assert [example.split for example in examples] == ["", "train", ""]


def test_json_lists_may_be_keyed_by_split(tmp_path):
    content = {key: [{"image": f"{key}.jpg", "caption": key}] for key in ("training", "dev")}
    (path := tmp_path / "a.json").write_text(json.dumps(content))
    assert resolve_splits(path) == {"training": "train", "dev": "val"}


def test_unknown_split_is_skipped_for_training_and_kept_for_scoring(tmp_path):
    (path := tmp_path / "a.csv").write_text("image,caption,split\na,x,train\nb,y,qual_dev\n")
    _, examples, (problem,) = read_annotations(path)
    assert [example.id for example in examples] == ["a"]
    assert (problem.kind, problem.is_fatal, problem.location.number) == ("unknown_split", False, 3)
    assert "qual_dev" in problem.message
    assert read_references(path) == {"a": ["x"], "b": ["y"]}


def test_split_column_without_any_known_split_is_rejected(tmp_path):
    (path := tmp_path / "a.csv").write_text("image,caption,set\na,x,A\nb,y,B\n")
    with pytest.raises(InputError, match=r"values \['A', 'B'\], but none is train"):
        read_annotations(path)
