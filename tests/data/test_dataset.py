import hashlib
import json

import pytest
from PIL import Image

from captioner.config import Data
from captioner.data.dataset import load_splits, open_dataset
from captioner.encoders import patches
from captioner.encoders.cache import FeatureCache
from captioner.errors import InputError


def load_train_and_val(annotations, **settings):
    data = Data(annotations=str(annotations), **settings)
    return load_splits(data, ["train", "val"], FeatureCache(patches.ENCODER, "float32"))


def test_all_captions_are_loaded_and_empty_ones_are_reported(write_edited_scenes, capsys):
    def edit_entries(images):
        for image, count in zip(images[2:6], (1, 5, 7, 0), strict=True):
            image["sentences"] = [{"raw": f"shape number {n}"} for n in range(count)]
        images[2]["sentences"].append({"raw": "."})

    train = load_train_and_val(write_edited_scenes(edit_entries))["train"]
    assert train.ids[:4] == [2, 3, 4, 6]
    assert [len(captions) for captions in train.references[:3]] == [1, 5, 7]
    messages = capsys.readouterr().err
    assert "no words: 1." in messages
    assert "no caption: 1." in messages


def test_unreadable_images_are_listed_and_skipped_only_with_skip_bad_images(
    write_edited_scenes, tmp_path, capsys
):
    Image.effect_noise((200, 200), 50).save(tmp_path / "half.jpg")
    jpeg = (tmp_path / "half.jpg").read_bytes()
    for name, content in {"half": jpeg[: len(jpeg) // 2], "empty": b"", "text": b"hi"}.items():
        (tmp_path / f"{name}.jpg").write_bytes(content)
    names = ["half.jpg", "empty.jpg", "text.jpg", "missing.jpg"]

    def edit_entries(images):
        for image, name in zip(images[2:], names, strict=False):
            image["filename"] = name

    with pytest.raises(InputError) as error:
        load_train_and_val(write_edited_scenes(edit_entries))
    assert all(name in str(error.value) for name in names)
    assert (
        len(
            load_train_and_val(write_edited_scenes(edit_entries), skip_bad_images=True)[
                "train"
            ].paths
        )
        == 48 - 4
    )
    assert "Skipping 4 of 54" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("edit_entries", "message"),
    [
        (lambda images: images.append(images[2] | {"split": "test"}), "2.png: test and train"),
        (lambda images: images[3].pop("split"), "entry 4: 'split' is missing"),
        (lambda images: images[3].update(sentences=[{"raw": None}]), "entry 4: None is not text"),
        (lambda images: images[3].update(imgid=2), "share the id 2"),
        (lambda images: [x.update(split="val") for x in images], "0 usable images in its train"),
        (lambda images: images.clear(), "one or more entries"),
    ],
)
def test_annotation_errors_identify_the_entry(write_edited_scenes, edit_entries, message):
    with pytest.raises(InputError, match=message):
        load_train_and_val(write_edited_scenes(edit_entries))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_equivalent_annotations_load_equal_splits(write_edited_scenes, encoding):
    def write_canonical(images):
        images[2]["sentences"] = [{"raw": "a café"}, {"raw": "一只猫"}]

    def write_variant(images):
        images[2].update(split="restval", imgid="2", sentences=[{"tokens": ["a", "café"]}])
        images[1]["split"] = " Validation"
        images.append(images[2] | {"sentences": ["一只猫"]})

    expected, path = (
        load_train_and_val(write_edited_scenes(write_canonical)),
        write_edited_scenes(write_variant),
    )
    path.write_text(json.dumps(json.loads(path.read_text()), ensure_ascii=False), encoding)
    assert load_train_and_val(path) == expected
    assert expected["train"].references[0] == ["a café", "一只猫"]


def test_image_directory_may_include_or_omit_filepath(scenes, tmp_path):
    content = json.loads(scenes.read_text())
    content["images"] = [x | {"filepath": scenes.parent.name} for x in content["images"]]
    (tmp_path / "nested.json").write_text(json.dumps(content))
    for directory in (scenes.parent, scenes.parents[1]):
        assert load_train_and_val(
            tmp_path / "nested.json", images=str(directory)
        ) == load_train_and_val(scenes)


def test_subset_equals_a_split_loaded_with_only_those_images(write_edited_scenes):
    complete = load_train_and_val(write_edited_scenes(lambda images: None))["val"]
    assert complete.keys == [hashlib.sha256(path.read_bytes()).digest() for path in complete.paths]
    assert (
        complete.select_images(range(1, 6))
        == load_train_and_val(write_edited_scenes(lambda images: images.pop(1)))["val"]
    )
    assert complete.select_images(range(1, 6)).digest != complete.digest


def test_references_need_no_image(write_edited_scenes):
    def edit_entries(images):
        images[1].update(filename="gone.png", sentences=["A Dog!", "..."])

    references = open_dataset(
        Data(annotations=str(write_edited_scenes(edit_entries)))
    ).get_references(["val"])
    assert (len(references), next(iter(references.values()))) == (6, ["A Dog!"])


def test_first_train_and_first_val_truncate_only_their_splits(scenes):
    complete, truncated = (
        open_dataset(Data(annotations=str(scenes), first_train=n, first_val=n // 2)) for n in (0, 7)
    )
    for split, count in (("train", 7), ("val", 3), ("test", 6)):
        assert (
            list(truncated.get_references([split]))
            == list(complete.get_references([split]))[:count]
        )
