"""Each caption is paired with the correct image, or the correct features."""

import base64
import json
from pathlib import Path

import h5py
import numpy as np
import pytest

from captioner.config import Data
from captioner.data.dataset import load_splits, open_dataset
from captioner.data.readers import infer_image_id, read_image_paths, read_references
from captioner.encoders import precomputed
from captioner.encoders.cache import FeatureCache
from captioner.errors import InputError
from captioner.io import feature_arrays


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def locate_captioned_files(directory, table, **settings):
    """Returns each caption's file, relative to `directory`."""
    (directory / "a.csv").write_text(table)
    dataset = open_dataset(Data(annotations=str(directory / "a.csv"), **settings))
    return {
        example.captions[0]: path.relative_to(directory).as_posix()
        for path, examples in dataset.examples.items()
        for example in examples
    }


@pytest.mark.parametrize(
    "name", ["a.jpg", "A.JPG", "a", "Photos\\a.jpg", "C:\\me\\Photos\\a.jpg", "/upload/1/a.jpg"]
)
def test_subdirectory_search_accepts_name_variants(tmp_path, name):
    create_files(tmp_path, "Photos/a.jpg")
    assert locate_captioned_files(tmp_path, f"image,caption\n{name},dog\n") == {
        "dog": "Photos/a.jpg"
    }


@pytest.mark.parametrize("name", ["COCO_train2014_{:012}.jpg", "{:012}.jpg", "{}.png"])
def test_numeric_id_resolves_to_the_numbered_file(tmp_path, name):
    create_files(tmp_path / "train2014", *map(name.format, [0, 10, 100]))
    actual = locate_captioned_files(tmp_path, "image_id,id,caption\n100.0,0,dog\n0,10,cat\n")
    assert actual == {"dog": f"train2014/{name.format(100)}", "cat": f"train2014/{name.format(0)}"}


@pytest.mark.parametrize("step", [1, -1])
def test_composed_and_decomposed_accents_name_the_same_file(tmp_path, step):
    listed, stored = ["caf\u00e9.jpg", "cafe\u0301.jpg"][::step]
    create_files(tmp_path, stored)
    actual = locate_captioned_files(tmp_path, f"image,caption\n{listed},dog\n")
    assert (tmp_path / actual["dog"]).is_file()


def test_same_file_name_in_another_directory_never_matches(tmp_path):
    create_files(tmp_path, "cats/a.jpg", "dogs/a.jpg", "b.jpg")
    assert locate_captioned_files(tmp_path, "image,caption\nbirds/a.jpg,bird\n") == {
        "bird": "birds/a.jpg"
    }
    with pytest.raises(InputError, match=r"a\.jpg matches several files"):
        locate_captioned_files(tmp_path, "image,caption\na.jpg,pet\n")
    with pytest.raises(InputError, match=r"2019/b\.jpg and 2020/b\.jpg are two images"):
        locate_captioned_files(tmp_path, "image,caption\n2019/b.jpg,old\n2020/b.jpg,new\n")


@pytest.mark.parametrize("prefix", ["/data/upload/1/", "https://labels.invalid/", ""])
def test_file_name_column_takes_precedence_over_row_id(tmp_path, prefix):
    create_files(tmp_path / "images", "1.png", "2.png")
    table = f"caption,captioning,id\ntwo,{prefix}2.png,1\none,{prefix}1.png,2\n"
    assert locate_captioned_files(tmp_path, table) == {"two": "images/2.png", "one": "images/1.png"}
    assert locate_captioned_files(tmp_path, table, image_column="id")["two"] == "images/1.png"


def test_two_path_columns_require_image_column(tmp_path):
    create_files(tmp_path, "a.png", "b.png")
    table = "id,before,after,caption\n1,a.png,b.png,dog\n"
    with pytest.raises(InputError, match="set image_column to before or after"):
        locate_captioned_files(tmp_path, table)
    assert locate_captioned_files(tmp_path, table, image_column="After") == {"dog": "b.png"}


def test_image_id_takes_precedence_over_urls(tmp_path):
    create_files(tmp_path, "7.jpg")
    table = "image_id,source,mirror,caption\n7,http://a.invalid/1.jpg,http://b.invalid/2.jpg,dog\n"
    assert locate_captioned_files(tmp_path, table) == {"dog": "7.jpg"}


def locate_ucm_features(directory, numbers, **settings):
    """Returns the array numbers of the images 1.jpg to 5.jpg, whose ids are 0 to 4."""
    create_files(directory, *(f"{number}.npy" for number in numbers))
    table = "filename,imgid,caption\n" + "".join(f"{n + 1}.jpg,{n},{n}\n" for n in range(5))
    actual = locate_captioned_files(directory, table, encoder="precomputed", **settings)
    return [int(Path(file).stem) for file in actual.values()]


@pytest.mark.parametrize("numbers", [[0, 1, 2, 3, 4], [1, 2, 3, 4, 5]])
def test_auto_selects_the_scheme_that_matches_all_features(tmp_path, numbers):
    assert locate_ucm_features(tmp_path, numbers) == numbers


@pytest.mark.parametrize("numbers", [range(6), range(1, 5), [0, 1, 3, 4]])
def test_ambiguous_naming_scheme_requires_array_names(tmp_path, numbers):
    with pytest.raises(InputError, match=r"(?s)array_names.*\n  (path|id): matches . of 5"):
        locate_ucm_features(tmp_path, numbers)
    assert locate_ucm_features(tmp_path, numbers, array_names="id") == [0, 1, 2, 3, 4]
    assert locate_ucm_features(tmp_path, numbers, array_names="stem") == [1, 2, 3, 4, 5]


def test_feature_file_collision_is_rejected(tmp_path):
    create_files(tmp_path, "1.npy")
    table = "image,caption\ntrain/1.jpg,dog\nval/1.jpg,cat\n"
    with pytest.raises(InputError, match="are two images"):
        locate_captioned_files(tmp_path, table, encoder="precomputed")


def create_regions(id):
    return np.float32(id + np.arange(3 * (1 + id % 4)).reshape(-1, 3) / 8)


def write_hdf5(directory, ids):
    with h5py.File(directory / "coco_detections.hdf5", "w") as file:
        for id in ids:
            file[f"{id}_features"], file[f"{id}_boxes"] = create_regions(id), np.ones((1, 4))
    return directory / "coco_detections.hdf5"


def write_tsv(directory, ids, text=bytes.decode):
    for part in range(2):
        rows = [
            f"{id}\t640\t480\t{len(create_regions(id))}\tAAAA\t{text(base64.b64encode(create_regions(id)))}\r\n"
            for id in ids[part::2]
        ]
        (directory / f"karpathy_train.tsv.{part}").write_bytes("".join(rows).encode())
    return directory


def write_tsv_with_bytes_repr(directory, ids):
    return write_tsv(directory, ids, repr)


def create_coco_config(directory, source, ids):
    rows = "".join(f"val2014/COCO_val2014_{id:012}.jpg\timage {id}\n" for id in ids)
    (directory / "captions.tsv").write_text("image\tcaption\n" + rows)
    return Data(
        annotations=str(directory / "captions.tsv"), images=str(source), encoder="precomputed"
    )


@pytest.mark.parametrize("write", [write_hdf5, write_tsv, write_tsv_with_bytes_repr])
def test_bundle_regions_are_read_without_copying_the_bundle(tmp_path, monkeypatch, write):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    source = write(tmp_path, range(30, 0, -1))
    cache = FeatureCache(precomputed.encoder(4, 3), "float32")
    (split,) = load_splits(
        create_coco_config(tmp_path, source, range(1, 21)), ["train"], cache
    ).values()
    for (caption,), actual in zip(
        split.references, cache.load_features(split.paths)[:], strict=True
    ):
        expected = create_regions(int(caption.split()[1]))
        np.testing.assert_array_equal(actual[1 : 1 + len(expected)], expected)
        assert np.isnan(actual[1 + len(expected) :]).all()
    assert (cache.directory / "rows").stat().st_size == len(split.paths) * 5 * 3 * 2
    assert len([path for path in (tmp_path / "cache").rglob("*") if path.is_file()]) < 9
    assert sorted(map(infer_image_id, feature_arrays.find_arrays(source))) == list(range(1, 31))


@pytest.mark.parametrize("write", [write_hdf5, write_tsv])
def test_modified_or_incomplete_bundle_is_detected(tmp_path, monkeypatch, write):
    def compute_digest(ids):
        cache = FeatureCache(precomputed.encoder(4, 3), "float32")
        data = create_coco_config(tmp_path, write(tmp_path, ids), range(9))
        return load_splits(data, ["train", "val", "test"], cache)["train"].digest

    assert (before := compute_digest(range(9))) == compute_digest(range(12)[::-1])
    with pytest.raises(InputError, match=r"(?s)1 of 9 images cannot be read.*/8\b"):
        compute_digest(range(8))
    monkeypatch.setitem(globals(), "create_regions", lambda id: np.float32([[id, 1, 2]]))
    assert compute_digest(range(10)) != before


def test_truncated_tsv_row_affects_only_its_image(tmp_path):
    path = write_tsv(tmp_path, [1, 2, 3]) / "karpathy_train.tsv.0"
    path.write_bytes(path.read_bytes()[:-9])
    cache = FeatureCache(precomputed.encoder(4, 3), "float32")
    assert cache.find_unreadable_images([path / "1", path / "3", path / "4"]) == {
        path / "3": "the row does not decode to 4 regions",
        path / "4": "karpathy_train.tsv.0 has no entry for image 4",
    }


def test_coco_image_info_provides_images_but_no_references(tmp_path):
    images = [{"id": id, "file_name": f"COCO_test2014_{id:012}.jpg"} for id in (9, 1)]
    (info := tmp_path / "info.json").write_text(json.dumps({"info": {}, "images": images}))
    create_files(directory := tmp_path / "test2014", *(image["file_name"] for image in images))
    expected = {image["id"]: directory / image["file_name"] for image in images}
    assert read_image_paths(info) == read_image_paths(info, directory) == expected
    assert {infer_image_id(path): path for path in directory.iterdir()} == expected
    assert read_image_paths(info, source := write_hdf5(tmp_path, [1, 9]), True)[9] == source / "9"
    with pytest.raises(InputError, match="no captions in"):
        read_references(info)
