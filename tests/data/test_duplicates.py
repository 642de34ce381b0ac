"""Duplicates match after resizing and re-encoding, and similar but different images do not."""

import random
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw
from scipy.sparse.csgraph import connected_components

from captioner.data import duplicates, signatures
from captioner.data.duplicates import group_duplicates, has_duplicate
from captioner.data.signatures import HASH_BYTES, SIGNATURE_BYTES, load_signatures, read_file_keys


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))


def find_groups(paths):
    return group_duplicates(load_signatures(read_file_keys(paths)))


def make_texture(seed, size=(320, 240)):
    pixels = np.random.default_rng(seed).integers(0, 256, (18, 24, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def save_copies(image, directory):
    """Saves `image` in several sizes, formats and orientations, and returns the paths."""
    directory.mkdir()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(directory / "original.jpg", quality=90)
    image.save(directory / "comment.jpg", quality=90, comment="another file")
    image.save(directory / "compressed.jpg", quality=50)
    image.save(directory / "converted.webp", quality=80, method=0)
    image.reduce(2).save(directory / "half.png")
    image.resize((1100, 600)).save(directory / "stretched.jpg")
    image.transpose(Image.Transpose.ROTATE_90).save(directory / "rotated.jpg", exif=exif)
    return sorted(directory.iterdir())


def test_resized_and_reencoded_copies_form_one_group_per_image(tmp_path):
    expected = [save_copies(make_texture(seed), tmp_path / str(seed)) for seed in range(4)]
    assert find_groups([path for group in expected for path in group]) == expected


def test_copies_of_real_photos_match_and_other_photos_do_not(real_data, tmp_path):
    photos = sorted(real_data("coco10k").glob("images/**/*.jpg"))[:10]
    expected = [save_copies(Image.open(path), tmp_path / path.stem) for path in photos]
    assert find_groups([path for group in expected for path in group]) == expected


def test_aerial_photos_of_the_same_beach_do_not_match(real_data):
    paths = [real_data("ucm") / f"images/{number}.jpg" for number in range(301, 401)]
    assert len(read_file_keys(paths)) == 100
    assert find_groups(paths) == []


def draw_shapes(colour="red", shape="ellipse", offset=0):
    image = Image.new("RGB", (96, 96))
    canvas = ImageDraw.Draw(image)
    canvas.rectangle((50, 3, 72, 25), "yellow")
    getattr(canvas, shape)((25 + offset, 49, 47 + offset, 71), colour)
    return image


def draw_page(seed):
    rng, image = random.Random(seed), Image.new("RGB", (300, 400), "white")
    for top in range(20, 380, 14):
        line = " ".join("".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(9))
        ImageDraw.Draw(image).text((20, top), line, "black")
    return image


@pytest.mark.parametrize(
    "make_images",
    [
        lambda: [draw_shapes(), draw_shapes(shape="rectangle"), draw_shapes(offset=4)],
        lambda: [draw_shapes((255, 0, 0)), draw_shapes((0, 130, 0))],  # equal luminance
        lambda: [Image.new("RGB", (8, 8), (level, 0, 0)) for level in range(20)],
        lambda: [draw_page(seed) for seed in range(10)],
    ],
    ids=["shapes", "colours", "uniform", "text"],
)
def test_similar_but_different_images_do_not_match(tmp_path, make_images):
    for index, image in enumerate(make_images()):
        image.save(tmp_path / f"{index}.png")
    assert find_groups(tmp_path.glob("*.png")) == []


def test_cache_avoids_decoding_and_survives_a_partial_write(tmp_path, monkeypatch):
    paths = [tmp_path / f"{seed}.png" for seed in range(3)]
    for seed, path in enumerate(paths):
        make_texture(seed).save(path)
    expected = {path: signatures.compute_signature(path) for path in paths}
    load_signatures(read_file_keys(paths[:2]))
    with next(tmp_path.glob("cache/*/records")).open("ab") as file:
        file.write(b"partial")
    monkeypatch.setattr(signatures, "decode_image", decode := Mock(wraps=signatures.decode_image))
    for _ in range(2):
        assert load_signatures(read_file_keys(paths)) == expected
    assert [call.args[0] for call in decode.call_args_list] == paths[2:]
    make_texture(1).save(paths[0])
    assert load_signatures(read_file_keys(paths))[paths[0]] == expected[paths[1]]


def make_clustered_signatures(rng, count):
    """Returns signatures in clusters, with distances on both sides of both thresholds."""
    centres = rng.integers(10, 240, (count // 4, SIGNATURE_BYTES), np.uint8)
    rows = centres[rng.integers(len(centres), size=count)]
    flipped_bits = rng.random((count, 8 * HASH_BYTES)) < 0.03
    rows[:, :HASH_BYTES] ^= np.packbits(flipped_bits, axis=1)
    rows[:, HASH_BYTES:] += rng.integers(0, 9, (count, 1), np.uint8)
    return rows


@pytest.mark.parametrize("seed", range(3))
def test_indexed_search_equals_exhaustive_comparison(seed):
    rows = make_clustered_signatures(np.random.default_rng(seed), 200)
    bits, colours = np.unpackbits(rows[:, :HASH_BYTES], axis=1), rows[:, HASH_BYTES:].astype(int)
    matches = (bits[:, None] != bits).sum(axis=2) <= duplicates.MAX_HASH_DISTANCE
    matches &= abs(colours[:, None] - colours).max(axis=2) <= duplicates.MAX_COLOUR_DISTANCE

    expected_matches = matches[:100, 100:].any(axis=1)
    assert 20 < expected_matches.sum() < 80
    np.testing.assert_array_equal(has_duplicate(rows[:100], rows[100:]), expected_matches)
    _, labels = connected_components(matches)
    expected_groups = [np.flatnonzero(labels == label).tolist() for label in set(labels)]
    groups = group_duplicates({index: row.tobytes() for index, row in enumerate(rows)})
    assert sorted(groups) == sorted(group for group in expected_groups if len(group) > 1)


def test_comparison_count_is_linear_when_all_hashes_collide(monkeypatch):
    monkeypatch.setattr(duplicates, "MAX_NEIGHBOURS", 4)
    monkeypatch.setattr(duplicates, "is_match", is_match := Mock(wraps=duplicates.is_match))

    def count_comparisons(count):
        rows = np.random.default_rng(0).integers(0, 256, (count, SIGNATURE_BYTES), np.uint8)
        rows[:, :HASH_BYTES] = 0
        is_match.reset_mock()
        assert has_duplicate(rows, rows).all()
        return sum(len(call.args[0]) for call in is_match.call_args_list)

    assert count_comparisons(800) < 4.2 * count_comparisons(200)
