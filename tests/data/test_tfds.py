import hashlib
import http.server
import json
import socket
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

from captioner.config import Data
from captioner.data.dataset import load_splits
from captioner.data.readers import downloads, read_references
from captioner.encoders import patches
from captioner.encoders.cache import FeatureCache
from captioner.errors import InputError

pytest.importorskip("array_record")
tfds = pytest.importorskip("tensorflow_datasets")
builders = pytest.importorskip("captioner.data.readers.builders")


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Fails the test if TFDS resolves any host but the loopback address."""
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"{host} was looked up")
        return getaddrinfo(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)


def load_all_splits(name):
    cache = FeatureCache(patches.ENCODER, "float32")
    return load_splits(Data(annotations=str(name)), ["train", "val", "test"], cache)


@pytest.fixture
def images(scenes):
    return json.loads(scenes.read_text())["images"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `files` on loopback. Truncates each file in `truncated` once, and logs `requests`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            http_server.requests.append(name := self.path[1:])
            if http_server.raw_response:
                return self.wfile.write(http_server.raw_response)
            body = http_server.files[name]
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if name in http_server.truncated else body)
            http_server.truncated.discard(name)

    def publish(builder, archives):
        published = []
        for name, members in archives.items():
            with zipfile.ZipFile(tmp_path / name, "w") as archive:
                for member, content in members.items():
                    archive.writestr(member, content)
            http_server.files[name] = body = (tmp_path / name).read_bytes()
            url = f"http://127.0.0.1:{http_server.server_port}/{name}"
            published.append(builders.Archive(url, len(body), hashlib.sha256(body).hexdigest()))
        monkeypatch.setattr(builder, "ARCHIVES", published)

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(builders, "IMAGES_PER_SHARD", 20)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.files, http_server.truncated, http_server.requests, http_server.publish = (
            {},
            set(),
            [],
            publish,
        )
        http_server.raw_response = None
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        yield http_server
        http_server.shutdown()


@pytest.fixture
def flickr(server, scenes, images):
    tokens = [
        f"{image['filename']}#{number}\t{sentence['raw']}\n"
        for image in images
        for number, sentence in enumerate(image["sentences"])
    ]
    text = {"Flickr8k.token.txt": "".join(tokens) + "unlisted.jpg.1#0\tA caption\n"}
    for list_name, split in {"train": "train", "dev": "val", "test": "test"}.items():
        names = [image["filename"] for image in images if image["split"] == split]
        text[f"Flickr_8k.{list_name}Images.txt"] = "\n".join(names)
    photos = {}
    for name in (image["filename"] for image in images):
        photos[f"Flicker8k_Dataset/{name}"] = (scenes.parent / name).read_bytes()
        photos[f"__MACOSX/Flicker8k_Dataset/._{name}"] = b"not an image"
    server.publish(builders.Flickr8k, {"text.zip": text, "photos.zip": photos})
    return server


def assert_same_data(splits, scenes):
    for name, expected in load_all_splits(scenes).items():
        assert splits[name].references == expected.references
        assert [p.read_bytes() for p in splits[name].paths] == [
            p.read_bytes() for p in expected.paths
        ]


def test_retry_after_interrupted_download_reuses_complete_archives(
    flickr, scenes, tmp_path, capsys
):
    flickr.truncated.add("photos.zip")
    with pytest.raises(InputError, match=r"(?s)Cannot download.*same command retries"):
        load_all_splits("tfds:flickr8k")
    assert not list(tmp_path.glob("tfds/downloads/photos*"))
    assert_same_data(splits := load_all_splits("tfds:flickr8k"), scenes)
    assert flickr.requests == ["text.zip", "photos.zip", "photos.zip"]
    assert splits["test"].ids[:2] == ["0.png", "10.png"]
    assert capsys.readouterr().out == ""

    # Later reads do not import TFDS.
    code = """if True:
        import pathlib, sys
        from captioner.data.readers import read_references
        print(len(read_references(pathlib.Path("tfds:flickr8k"))))
        print(sorted({"jax", "tensorflow_datasets"} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["60", "[]"]


@pytest.mark.parametrize(
    "reply",
    [
        b"\r\n",
        b"HTTP/1.1 404 Not Found\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nffff\r\nPK",
        b"HTTP/1.1 200 OK\r\n\r\nPK",
        b"HTTP/1.1 200 OK\r\nContent-Length: many\r\n\r\nPK",
    ],
)
def test_invalid_http_response_raises_input_error(flickr, reply):
    flickr.raw_response = reply
    with pytest.raises(InputError, match="same command retries"):
        read_references(Path("tfds:flickr8k"))


def test_stalled_download_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.05)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener:  # connects, but never responds
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.zip"
        with pytest.raises(InputError, match=r"Cannot download .*a\.zip: timed out"):
            downloads.fetch_archive(downloads.Archive(url, 1, ""), tmp_path)
    assert not list(tmp_path.iterdir())


def test_wrong_checksum_is_rejected_and_manual_download_is_used(flickr, scenes, tmp_path):
    original = flickr.files["photos.zip"]
    flickr.files["photos.zip"] = original[:-1] + b"!"
    with pytest.raises(InputError, match=r"photos\.zip.*expected the SHA-256"):
        load_all_splits("tfds:flickr8k")
    assert not list(tmp_path.glob("tfds/**/dataset_info.json"))

    (manual := tmp_path / "tfds/downloads/manual").mkdir(exist_ok=True)
    (manual / "photos.zip").write_bytes(original)
    assert_same_data(load_all_splits("tfds:flickr8k"), scenes)
    assert flickr.requests == ["text.zip", "photos.zip"]


def test_coco_builder_digests_match_the_karpathy_file(server, scenes, images):
    archives = {"text.zip": {}, "train2014.zip": {}, "val2014.zip": {}}
    for number, image in enumerate(images):
        image |= {"cocoid": number, "filepath": "train2014" if number % 10 > 3 else "val2014"}
        image["split"] = "restval" if number % 10 in (2, 3) else image["split"]
        content = (scenes.parent / image["filename"]).read_bytes()
        archives[f"{image['filepath']}.zip"][f"{image['filepath']}/{image['filename']}"] = content
    archives["text.zip"]["dataset_coco.json"] = json.dumps({"images": images})
    server.publish(builders.CocoKarpathy, archives)
    actual, expected = load_all_splits("tfds:coco_karpathy"), load_all_splits(scenes)
    assert [s.digest for s in actual.values()] == [s.digest for s in expected.values()]


def build_dataset(directory, features, splits, file_format):
    """Builds a third-party data set with `GeneratorBasedBuilder`."""

    class Custom(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("2.0.0")

        def _info(self):
            features_dict = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(
                builder=self, features=features_dict, disable_shuffling=True
            )

        def _split_generators(self, dl_manager):
            return {name: self._generate_examples(rows) for name, rows in splits.items()}

        def _generate_examples(self, rows):
            yield from enumerate(rows)

    builder = Custom(data_dir=directory, file_format=file_format)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=0))
    return builder


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_prepared_dataset_loads_by_name_or_directory(
    scenes, images, tmp_path, monkeypatch, file_format
):
    features = {  # as in TFDS's own coco_captions
        "image": tfds.features.Image(),
        "image/filename": tfds.features.Text(),
        "image/id": np.int64,
        "captions": tfds.features.Sequence({"text": np.str_, "id": np.int64}),
    }
    splits = {"train": [], "validation": [], "test": []}
    for image in images:
        splits[image["split"].replace("val", "validation")].append(
            {
                "image": str(scenes.parent / image["filename"]),
                "image/filename": image["filename"],
                "image/id": image["imgid"],
                "captions": [{"text": s["raw"], "id": 1} for s in image["sentences"]],
            }
        )
    builder = build_dataset(tmp_path, features, splits, "array_record")
    if file_format == "tfrecord":
        convert_to_tfrecord(builder)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    for name in ("tfds:custom", "tfds:custom:2.0.0", builder.data_dir):
        assert [s.digest for s in load_all_splits(name).values()] == [
            s.digest for s in load_all_splits(scenes).values()
        ]


def test_corrupt_record_is_rejected(scenes, tmp_path):
    features = {"image": tfds.features.Image(), "title": tfds.features.Text()}
    rows = [{"image": str(scenes.parent / "0.png"), "title": text} for text in ("A cat", "A dog")]
    convert_to_tfrecord(
        builder := build_dataset(tmp_path, features, {"train": rows}, "array_record")
    )
    assert read_references(tmp_path, caption_column="title")["train/1"] == ["A dog"]
    (shard,) = Path(builder.data_dir).glob("*.tfrecord*")
    shard.write_bytes(shard.read_bytes().replace(b"A dog", b"A fog"))
    with pytest.raises(InputError, match="expected 2 train records, read 1 valid"):
        read_references(tmp_path, caption_column="title")


def convert_to_tfrecord(builder):
    """TFDS needs TensorFlow to write TFRecord files, so this uses tensorboardX's writer."""
    from tensorboardX.record_writer import RecordWriter

    for split, info in builder.info.splits.items():
        (shard,) = info.filepaths
        writer = RecordWriter(str(shard).replace("array_record", "tfrecord"))
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        for record in builder.as_data_source(split, deserialize_method=raw):
            writer.write(record)
        writer.close()
        shard.unlink()
    info = builder.data_path / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))


def test_missing_dataset_or_caption_feature_is_reported(scenes, tmp_path, monkeypatch):
    features = {"image": tfds.features.Image(), "label": np.int64}
    rows = [{"image": str(scenes.parent / "0.png"), "label": 1}]
    build_dataset(tmp_path, features, {"train": rows}, "array_record")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    with pytest.raises(InputError, match=r"one caption feature, but found image, label"):
        read_references(tmp_path / "custom")
    with pytest.raises(InputError, match="no prepared TFDS data set"):
        load_all_splits("tfds:flicker8k")
