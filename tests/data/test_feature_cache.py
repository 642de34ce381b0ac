import dataclasses
import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from captioner.encoders import patches
from captioner.encoders.cache import FeatureCache
from captioner.errors import InputError
from captioner.io.images import load_image

BATCH_SIZE = 8


@pytest.fixture
def paths(scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
    shutil.copytree(scenes.parent, tmp_path / "images")
    return [tmp_path / "images" / f"{number}.png" for number in range(3 * BATCH_SIZE)]


def make_cache(calls, **changes):
    """Returns a new cache instance whose encoder appends each batch size to `calls`."""

    def encode(pixels):
        calls.append(len(pixels))
        return patches.encode_patches(pixels)

    encoder = dataclasses.replace(patches.ENCODER, load=lambda precision: encode, **changes)
    return FeatureCache(encoder, "float32")


def encode_directly(paths):
    pixels = np.stack([load_image(path, 48) for path in paths])
    return patches.encode_patches(pixels).astype(np.float16)


def test_cached_features_are_reused_in_any_order_and_from_any_path(paths):
    make_cache([]).load_features(paths)
    requested, calls = [paths[5].rename(paths[5].with_name("moved.png")), paths[2], paths[2]], []
    features = make_cache(calls).load_features(requested)
    assert isinstance(features.table, np.memmap)
    np.testing.assert_array_equal(features[:], encode_directly(requested))
    assert not calls


def test_cache_recovers_from_a_partial_write(paths):
    def read(path):
        if path == paths[-1]:
            raise KeyboardInterrupt
        return patches.ENCODER.read(path)

    killed, calls = make_cache([], read=read), []
    with pytest.raises(KeyboardInterrupt):
        killed.load_features(paths)
    for name in ("rows", "keys"):
        with (killed.directory / name).open("ab") as file:
            file.write(b"torn")
    np.testing.assert_array_equal(make_cache(calls).load_features(paths)[:], encode_directly(paths))
    assert len(calls) == 1


def test_modified_image_is_encoded_again(paths):
    before = make_cache([]).load_features(paths[:2])[:]
    shutil.copy(paths[9], paths[0])
    after = make_cache([]).load_features(paths[:2])[:]
    np.testing.assert_array_equal(after, encode_directly(paths[:2]))
    assert (before[0] != after[0]).any()


def test_each_encoder_has_a_separate_cache(paths):
    make_cache([]).load_features(paths)
    make_cache(calls := [], identity="another").load_features(paths)
    assert len(calls) == 3


def test_empty_path_list_returns_empty_features(paths):
    assert make_cache([]).load_features([])[:].shape == (0, *patches.ENCODER.shape)


def test_index_is_rebuilt_after_the_cache_is_deleted_and_refilled(paths):
    (cache := make_cache([])).load_features(paths[:3])
    shutil.rmtree(cache.directory)
    make_cache([]).load_features(paths[::-1])
    np.testing.assert_array_equal(cache.load_features(paths)[:], encode_directly(paths))


def test_unscaled_row_of_a_high_bit_depth_image_is_not_reused(paths):
    deep_path = paths[0].with_name("deep.png")
    Image.fromarray(np.uint16(Image.open(paths[0]).convert("L")) * 16).save(deep_path)
    (cache := make_cache(calls := [])).directory.mkdir(parents=True)
    (cache.directory / "keys").write_bytes(
        cache.get_file_key(deep_path) + cache.get_file_key(paths[1])
    )
    (cache.directory / "rows").write_bytes(np.zeros((2, *patches.ENCODER.shape), np.float16))
    assert not cache.load_features([paths[1]])[:].any()
    for _ in range(2):
        np.testing.assert_array_equal(
            cache.load_features([deep_path])[:], encode_directly([deep_path])
        )
    assert len(calls) == 1


def make_hooked_cache(hook):
    """Returns a cache that calls `hook` with each file that it reads."""

    def read(path):
        hook(path)
        return patches.ENCODER.read(path)

    return make_cache([], read=read)


def encode_concurrently(*jobs):
    """Encodes each list of paths in a thread, and returns the files that were read.

    No thread reads a file until all have started to.
    """
    read_paths, started = [], [threading.Event() for _ in jobs]

    def run_job(job_paths, event):
        def hook(path):
            event.set()
            assert all(other.wait(20) for other in started), "one run waited for another"
            read_paths.append(path)

        np.testing.assert_array_equal(
            make_hooked_cache(hook).load_features(job_paths)[:], encode_directly(job_paths)
        )

    with ThreadPoolExecutor() as pool:
        list(pool.map(run_job, jobs, started))
    return read_paths


def test_runs_on_disjoint_images_do_not_block(paths):
    assert sorted(encode_concurrently(paths[1:], paths[:1])) == sorted(paths)


def test_concurrent_runs_encode_each_image_once(paths):
    all_paths = [paths[0].with_name(f"{number}.png") for number in range(56)]
    assert sorted(encode_concurrently(all_paths, all_paths)) == sorted(all_paths)


def test_batch_lock_files_are_removed(paths):
    encode_concurrently(paths, paths)
    assert not list((make_cache([]).directory / "claims").iterdir())


def test_overlapping_runs_in_different_orders_get_correct_rows(paths):
    assert set(encode_concurrently(paths, paths[:2:-1])) == set(paths)


def test_waiting_run_encodes_the_batch_of_a_failed_run(paths, monkeypatch):
    monkeypatch.setattr("captioner.encoders.cache.POLLS_BEFORE_MESSAGE", 0)
    started, waiting = threading.Event(), threading.Event()
    monkeypatch.setattr("captioner.encoders.cache.log_info", lambda _: waiting.set())

    def fail_while_holding_lock(_):
        started.set()
        assert waiting.wait(20)
        raise InterruptedError

    with ThreadPoolExecutor() as pool:
        first = pool.submit(make_hooked_cache(fail_while_holding_lock).load_features, paths[:1])
        started.wait()
        np.testing.assert_array_equal(
            make_cache([]).load_features(paths[:1])[:], encode_directly(paths[:1])
        )
    assert isinstance(first.exception(), InterruptedError)


def test_waiting_message_is_logged_once(paths, monkeypatch):
    monkeypatch.setattr("captioner.encoders.cache.POLLS_BEFORE_MESSAGE", 2)
    monkeypatch.setattr("captioner.encoders.cache.log_info", (events := []).append)
    cache = make_cache([])
    (other := FileLock(cache.directory / "claims" / cache.get_file_key(paths[0]).hex())).acquire()

    def record_sleep(_):
        events.append("sleep")
        if len(events) == 6:
            other.release()

    monkeypatch.setattr("captioner.encoders.cache.time", SimpleNamespace(sleep=record_sleep))
    np.testing.assert_array_equal(cache.load_features(paths)[:], encode_directly(paths))
    assert [event[:7] for event in events] == ["sleep"] * 2 + ["Waiting"] + ["sleep"] * 3


def test_key_reads_grow_linearly(paths, monkeypatch):
    cache, counts = make_cache([]), []
    read = cache._read_keys
    monkeypatch.setattr(cache, "_read_keys", lambda a, b: counts.append(b - a) or read(a, b))
    cache.load_features([paths[0].with_name(f"{number}.png") for number in range(60)])
    assert sum(counts) < 2 * 60


def test_full_disk_error_names_the_path_and_keeps_written_rows(paths, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (cache := make_cache(calls := [])).load_features(paths[:BATCH_SIZE])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(InputError, match=f"Cannot write {cache.directory}: No space left"):
            cache.load_features(paths)
    calls.clear()
    np.testing.assert_array_equal(cache.load_features(paths)[:], encode_directly(paths))
    assert len(calls) == 2
