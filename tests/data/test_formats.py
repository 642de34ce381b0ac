"""Formats that are not one text file: workbooks, sidecars, Parquet and WebDataset."""

import io
import json
import shutil
import sys
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from captioner.config import Data
from captioner.data.dataset import load_splits, open_dataset
from captioner.data.readers import read_annotations, read_image_paths, read_references
from captioner.encoders import patches
from captioner.encoders.cache import FeatureCache
from captioner.errors import InputError

SPLIT_DIRECTORIES = {"train": "train", "val": "validation", "test": "test"}


@pytest.fixture
def samples(scenes):
    """Each split's file names, bytes and captions, read without the readers."""
    splits = {split: [] for split in SPLIT_DIRECTORIES}
    for image in json.loads(scenes.read_text())["images"]:
        content = (scenes.parent / image["filename"]).read_bytes()
        captions = [sentence["raw"] for sentence in image["sentences"]]
        splits[image["split"]].append((image["filename"], content, captions))
    return splits


def load_all_splits(annotations, **settings):
    data = Data(annotations=str(annotations), **settings)
    return load_splits(data, list(SPLIT_DIRECTORIES), FeatureCache(patches.ENCODER, "float32"))


def assert_paired(splits, samples):
    for name, split in splits.items():
        actual = zip((path.read_bytes() for path in split.paths), split.references, strict=True)
        assert sorted(actual) == sorted(sample[1:] for sample in samples[name])


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def write_tar(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in members:
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return path


def test_workbook_is_read_like_csv(tmp_path):
    rows = [[], ["", "Our photos"], ["", "Image ID", "Caption"], ["", 7, "A dog, asleep"], []]
    rows += [["", 7, 1984], ["", "b.jpg", "一只猫"], ["", "c.jpg"]]
    path = write_workbook(tmp_path / "a.xlsx", notes=[["Taken in May"]], photos=rows)
    (tmp_path / "~$a.xlsx").write_text("Excel's lock")
    expected = {7: ["A dog, asleep", "1984"], "b.jpg": ["一只猫"], "c.jpg": [""]}
    assert read_references(path) == read_references(tmp_path) == expected
    assert [example.location.number for example in read_annotations(path).examples] == [4, 6, 7, 8]


def test_multiple_sheets_must_be_named_after_splits(tmp_path):
    first, second = ([["image", "text"], [name, "x"]] for name in ("a.jpg", "b.jpg"))
    path = write_workbook(tmp_path / "a.xlsx", Train=first, Validation=second)
    assert [example.split for example in read_annotations(path).examples] == ["train", "val"]
    with pytest.raises(InputError, match="in the sheets old and new"):
        read_references(write_workbook(path, old=first, new=second))


@pytest.mark.parametrize("suffix", [".txt", ".png.txt"])
def test_sidecar_lines_are_captions(samples, tmp_path, suffix):
    for split, split_samples in samples.items():
        (directory := tmp_path / SPLIT_DIRECTORIES[split]).mkdir()
        for name, content, captions in split_samples:
            (directory / name).write_bytes(content)
            (directory / name).with_suffix(suffix).write_text(
                "\r\n".join(captions) + "\n\n", "utf-8-sig"
            )
    assert_paired(load_all_splits(tmp_path), samples)


def test_missing_orphaned_and_shared_sidecars_are_reported(tmp_path):
    for name in ("caption 1.png", "bare.png", "shared.jpg", "shared.png", "._caption 1.png"):
        (tmp_path / name).touch()
    for name in ("caption 1", "shared", "orphan"):
        (tmp_path / f"{name}.txt").write_text("a dog")
    _, examples, problems = read_annotations(tmp_path)
    assert {e.file: e.captions for e in examples} == {"bare.png": (), "caption 1.png": ("a dog",)}
    assert [(p.location.file.name, p.is_fatal) for p in problems] == [
        *[("shared.txt", True)] * 2,
        ("orphan.txt", False),
    ]


def test_annotation_file_takes_precedence_over_detection_labels(tmp_path):
    (tmp_path / "a.jpg").touch()
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.1 0.1")
    (tmp_path / "data.json").write_text('{"a.jpg": "A dog"}')
    assert read_references(tmp_path) == {"a.jpg": ["A dog"]}


@pytest.mark.parametrize("path", [lambda name: name, lambda name: None, lambda name: "image.png"])
def test_parquet_pairs_embedded_images_with_their_captions(samples, tmp_path, path):
    for split, split_samples in samples.items():
        rows = [
            {"image": {"bytes": content, "path": path(name)}, "text": caption}
            for name, content, captions in split_samples
            for caption in captions
        ]
        for shard, part in enumerate([rows[:7], rows[7:]]):  # splits one image's rows
            write_parquet(
                tmp_path / f"data/{SPLIT_DIRECTORIES[split]}-0000{shard}-of-00002.parquet", part
            )
    (tmp_path / "dataset_infos.json").write_text("{}")
    assert_paired(splits := load_all_splits(tmp_path), samples)
    assert (splits["test"].ids[0] == "0.png") == (path("0.png") == "0.png")


def test_embedded_images_are_unpacked_once_and_again_after_a_change(samples, tmp_path, capsys):
    rows = [{"jpg": b, "cocoid": n, "alt": c} for n, (_, b, c) in enumerate(samples["val"])]
    path = write_parquet(tmp_path / "a.parquet", rows)
    for _ in range(2):
        assert read_references(path, caption_column="alt")[5] == samples["val"][5][2]
    assert capsys.readouterr().err.count("Unpacked") == 1
    assert len(read_image_paths(write_parquet(path, rows[:3]), caption_column="alt")) == 3


def test_missing_embedded_image_and_cross_split_duplicate_are_reported(samples, tmp_path, capsys):
    rows = [
        {"image": {"bytes": content, "path": name}, "caption": captions, "split": split}
        for split, split_samples in samples.items()
        for name, content, captions in split_samples
    ]
    rows += [rows[0] | {"split": "test"}, rows[1] | {"image": None}]
    path = write_parquet(tmp_path / "a.parquet", rows)
    with pytest.raises(InputError, match="1 of 62 images cannot be read"):
        load_all_splits(path)
    assert len(load_all_splits(path, skip_bad_images=True)["test"].ids) == 7
    assert "duplicate in another split: 1." in capsys.readouterr().err


@pytest.mark.parametrize("cell", [lambda name: name, lambda name: {"bytes": None, "path": name}])
def test_parquet_may_reference_images_by_path(samples, scenes, tmp_path, cell):
    rows = [
        {"image": cell(name), "sentences": [{"raw": text} for text in captions], "split": split}
        for split, split_samples in samples.items()
        for name, _, captions in split_samples
    ]
    path = write_parquet(tmp_path / "a.parquet", rows)
    assert_paired(load_all_splits(path, images=str(scenes.parent)), samples)


@pytest.mark.parametrize("as_text", [True, False])
def test_webdataset_shards_may_each_number_their_samples_from_0(samples, tmp_path, as_text):
    for split, split_samples in samples.items():
        for shard, part in enumerate([split_samples[:4], split_samples[4:]]):
            members = []
            for key, (_, content, captions) in enumerate(part):
                fields = {"caption": "not this" if as_text else captions, "path": "/x/y.jpg"}
                members += [(f"{key}.png", content), (f"{key}.json", json.dumps(fields).encode())]
                members += [(f"{key}.txt", "\n".join(captions).encode())] * as_text
            write_tar(tmp_path / split / f"{shard:05}.tar", members)
    (tmp_path / "00000_stats.json").write_text("{}")
    assert_paired(load_all_splits(tmp_path), samples)


def test_member_names_are_not_used_as_output_paths(samples, tmp_path):
    members = [("../out/a.png", samples["val"][0][1]), ("../out/a.txt", b"A dog")]
    ((id, path),) = read_image_paths(write_tar(tmp_path / "in/0.tar", members)).items()
    assert (id, path.read_bytes()) == members[0]
    assert [file.name for file in tmp_path.rglob("*")] == ["in", "0.tar"]


def test_adding_a_shard_preserves_drawn_splits(tmp_path):
    def get_splits():
        dataset = open_dataset(Data(annotations=str(tmp_path)))
        return {path.read_bytes(): split for path, split in dataset.splits.items()}

    def write_shard(name):
        images = [(f"{n}.jpg", f"{name} {n}".encode()) for n in range(100)]
        members = [m for key, image in images for m in [(key, image), (key[:-3] + "txt", b"x")]]
        write_tar(tmp_path / name, members)

    write_shard("1.tar")
    before = get_splits()
    write_shard("0.tar")
    assert before.items() < get_splits().items()


def test_masks_and_other_binary_columns_are_not_read_as_images(samples, tmp_path):
    photo, mask = ({"bytes": content} for _, content, _ in samples["val"][:2])
    rows = [{"a": photo, "b": mask, "text": "x"}, {"a": None, "b": mask, "text": None}]
    with pytest.raises(InputError, match="set image_column to a or b"):
        read_image_paths(path := write_parquet(tmp_path / "a.parquet", rows))
    actual = read_image_paths(path, image_column="a").values()
    assert [file.read_bytes() for file in actual] == [photo["bytes"], b""]
    write_parquet(path, [{"path": "a.jpg", "md5": b"1234", "text": "x"}])
    assert read_image_paths(path) == {"a.jpg": tmp_path / "a.jpg"}


@pytest.mark.parametrize(
    ("column", "expected"), [("file_name", {1: ["x", "y"]}), ("image_id", {1: ["x"], 2: ["y"]})]
)
def test_identical_bytes_are_merged_unless_ids_differ(tmp_path, column, expected):
    taken = pa.array([1, 2], pa.timestamp("ns"))
    columns = {"image": [b"same"] * 2, column: ["1", "2"], "text": ["x", "y"], "taken": taken}
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    assert read_references(path) == expected
    assert len(set(read_image_paths(path).values())) == len(expected)


def test_two_sets_of_shards_are_not_mixed(tmp_path):
    for language in ("en", "fr"):
        write_parquet(tmp_path / language / "train.parquet", [{"image": "a.jpg", "text": "x"}])
    with pytest.raises(InputError, match=r"(?s)several sets.*en/train.*fr/train"):
        read_references(tmp_path)


@pytest.mark.parametrize("name", ["a.parquet", "a.tar", "a.xlsx"])
def test_truncated_or_missing_file_is_reported(samples, tmp_path, name):
    image = samples["val"][0][1]
    write_parquet(tmp_path / "a.parquet", [{"image": image, "text": "x"}])
    write_tar(tmp_path / "a.tar", [("a.txt", b"x"), ("a.png", image * 100)])
    write_workbook(tmp_path / "a.xlsx", a=[["image", "text"]])
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    for _ in range(2):
        with pytest.raises(InputError, match=f"Cannot read .*{name}"):
            read_references(tmp_path / name)
        shutil.rmtree(tmp_path, ignore_errors=True)


def test_shard_truncated_between_members_is_rejected(tmp_path):
    members = [(f"{n}.{suffix}", b"x") for n in range(3) for suffix in ("jpg", "txt")]
    path = write_tar(tmp_path / "0.tar", members)
    path.write_bytes(path.read_bytes()[: 4 * 1024 + 100])
    with pytest.raises(InputError, match="truncated"):
        read_references(path)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.parquet", "pyarrow", "parquet"), ("a.xlsx", "python_calamine", "excel")],
)
def test_missing_library_error_names_the_extra(tmp_path, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"{name} needs the {extra} extra: pip install"):
        read_references(tmp_path / name)


def write_sidecars(directory, texts):
    for number, text in enumerate(texts):
        (directory / f"{number}.png").write_bytes(bytes([number]))
        (directory / f"{number}.txt").write_text(text)
    return directory


def write_sidecar_shard(directory, texts):
    images = [(f"./{number}.png", bytes([number])) for number in range(len(texts))]
    captions = [(f"./{number}.txt", text.encode()) for number, text in enumerate(texts)]
    return write_tar(directory / "0.tar", images + captions[::-1])


@pytest.mark.parametrize("write", [write_sidecars, write_sidecar_shard])
@pytest.mark.parametrize(
    "description", ["A dog.\n\nIt sleeps.", "A dog.\n**Details:**\n- Brown", "A dog with:\na hat"]
)
def test_paragraph_sidecar_is_one_caption(tmp_path, capsys, write, description):
    source = write(tmp_path, [f"{description}\n", "A cat."])
    assert read_references(source) == {"0.png": [description], "1.png": ["A cat."]}
    assert "--sidecar_captions=lines" in capsys.readouterr().err
    lines = [line for line in description.splitlines() if line]
    assert read_references(source, sidecar_captions="lines")["0.png"] == lines
    assert list(read_annotations(source, legacy=True).examples[0].captions) == lines


@pytest.mark.parametrize("write", [write_sidecars, write_sidecar_shard])
def test_plain_lines_are_separate_captions_unless_the_mode_is_file(tmp_path, capsys, write):
    source = write(tmp_path, ["A dog.\nA pup.", "A cat.\nA pet.", "A cow.\n\nA calf."])
    assert [len(captions) for captions in read_references(source).values()] == [2, 2, 2]
    assert "--sidecar_captions=file" in capsys.readouterr().err
    assert read_references(source, sidecar_captions="file")["0.png"] == ["A dog.\nA pup."]


@pytest.mark.parametrize("write", [write_sidecars, write_sidecar_shard])
@pytest.mark.parametrize("name", ["config.json", "caption_settings.json"])
@pytest.mark.parametrize(
    "content", ['{"model": "x", "prompt": "Describe."}', '{"steps": 3, "preview": "0.png"}', "{}"]
)
def test_unrelated_json_does_not_replace_the_captions(tmp_path, write, name, content):
    write(tmp_path, ["a", "b", "c"])
    (tmp_path / name).write_text(content)
    assert read_references(tmp_path) == {"0.png": ["a"], "1.png": ["b"], "2.png": ["c"]}


def test_malformed_annotation_file_is_not_replaced_by_sidecars(tmp_path):
    write_sidecars(tmp_path, ["0 0.5 0.5 0.1 0.1"] * 2)
    (tmp_path / "data.json").write_text('{"0.png": "A dog", "1.png": "A cat",')
    with pytest.raises(InputError, match=r"data\.json is not valid JSON"):
        read_references(tmp_path)


def test_shard_members_are_paired_in_any_order(tmp_path):
    path = write_sidecar_shard(tmp_path, ["a", "b", "c"])
    images, references = read_image_paths(path), read_references(path)
    pairs = [(images[id].read_bytes(), references[id]) for id in images]
    assert pairs == [(b"\0", ["a"]), (b"\1", ["b"]), (b"\2", ["c"])]


@pytest.mark.parametrize(
    ("suffix", "mode"), [(".tar", "w"), (".tar.gz", "w:gz"), (".tgz", "w:gz"), (".tar.xz", "w:xz")]
)
def test_shards_are_found_by_directory_or_brace_pattern(tmp_path, suffix, mode):
    for name in ("train-09", "train-10", "val-09", "val-10"):
        members = [(f"{name}.jpg", name.encode()), (f"{name}.txt", name.encode())]
        write_tar(tmp_path / f"{name}{suffix}", members, mode)
    for source in (tmp_path, tmp_path / f"{{train,val}}-{{09..10}}{suffix}"):
        actual = [(example.captions[0], example.split) for example in read_annotations(source)[1]]
        assert actual == [(f"{s}-{n}", s) for s in ("train", "val") for n in ("09", "10")]
    with pytest.raises(InputError, match=rf"Cannot read .*val-11{suffix}"):
        read_references(tmp_path / f"val-{{09..99}}{suffix}")


@pytest.mark.parametrize(
    ("members", "caption_column"),
    [
        ({"caption.txt": "A dog", "url.txt": "no"}, ""),
        ({"en.txt": "A dog"}, ""),
        ({"jpg.txt": "A dog"}, ""),
        ({"en.txt": "A dog", "de.txt": "no"}, "en.txt"),
        ({"json": '{"en": {"text": "A dog"}, "de": {"text": "no"}}'}, "en.text"),
        ({"meta.json": '{"caption": "A dog"}'}, ""),
    ],
)
def test_shard_captions_may_have_any_extension(tmp_path, members, caption_column):
    members = [(f"a.{key}", text.encode()) for key, text in members.items()]
    path = write_tar(tmp_path / "0.tar", [("a.jpg", b"x"), *members])
    assert read_references(path, caption_column=caption_column) == {"a.jpg": ["A dog"]}


@pytest.mark.parametrize("image", ["a.jpg", {"bytes": b"x", "path": "a.jpg"}])
@pytest.mark.parametrize(
    ("fields", "caption_column"),
    [
        ({"annotation": {"caption": "A dog", "author": "no"}}, ""),
        ({"captions": {"text": ["A dog"], "id": [1]}}, ""),
        ({"captions": [{"text": "A dog", "id": 1}]}, ""),
        ({"annotations": [{"sentence": "A dog"}]}, ""),
        ({"texts": [{"user": "Describe.", "assistant": "A dog"}]}, ""),
        ({"caption": {"en": "A dog", "de": "no"}}, "caption.en"),
    ],
)
def test_parquet_captions_may_be_nested_in_structs(tmp_path, image, fields, caption_column):
    path = write_parquet(tmp_path / "a.parquet", [{"image": image} | fields])
    assert read_references(path, caption_column=caption_column) == {"a.jpg": ["A dog"]}


def test_parquet_conversation_may_embed_its_image_in_a_list(tmp_path):
    messages = [{"role": "user", "content": "Describe."}, {"role": "assistant", "content": "A dog"}]
    row = {"images": [{"bytes": b"x", "path": "a.jpg"}], "messages": messages}
    path = write_parquet(tmp_path / "a.parquet", [row])
    assert read_references(path) == {"a.jpg": ["A dog"]}
    assert read_image_paths(path)["a.jpg"].read_bytes() == b"x"
