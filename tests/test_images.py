import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from captioner.io import images
from captioner.io.images import diagnose_image, find_images, has_high_bit_depth, load_image

ORANGE = Image.new("RGB", (8, 8), (200, 100, 0))


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.new("L", (8, 8), 90), (90, 90, 90)),
        ("16_bit.png", Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), (90, 90, 90)),
        ("16_bit.tiff", Image.fromarray(np.full((8, 8), 90 * 257, ">u2")), (90, 90, 90)),
        ("palette.png", ORANGE.quantize(), (200, 100, 0)),
        ("cmyk.jpg", ORANGE.convert("CMYK"), (200, 100, 0)),
        ("transparent.png", Image.new("RGBA", (8, 8), (0, 0, 0, 0)), (255, 255, 255)),
        ("translucent.png", Image.new("LA", (8, 8), (0, 128)), (127, 127, 127)),
        ("plain.tiff", ORANGE, (200, 100, 0)),
        ("plain.webp", ORANGE, (200, 100, 0)),
        ("UPPERCASE.JPG", ORANGE, (200, 100, 0)),
    ],
)
def test_every_image_mode_loads_as_rgb(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    (path,) = find_images(tmp_path)
    assert diagnose_image(path) is None
    np.testing.assert_allclose(load_image(path, 4), np.broadcast_to(expected, (4, 4, 3)), atol=3)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    pixels = np.random.default_rng(0).integers(0, 256, (8, 16, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / name) as image:
        expected = ImageOps.exif_transpose(image)
    np.testing.assert_array_equal(images.decode_image(tmp_path / name), expected)


def test_exif_tag_of_the_wrong_type_does_not_prevent_rotation(tmp_path):
    pixels = np.zeros((16, 16), np.uint8)
    pixels[:, :8] = 255
    orientation = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)  # the left side becomes the top
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    Image.fromarray(pixels).save(path := tmp_path / "rotated.jpg", exif=exif)
    assert diagnose_image(path) is None
    loaded = load_image(path, 16)
    assert loaded[:7].min() > 240
    assert loaded[9:].max() < 15


def test_png_with_a_large_icc_profile_loads(tmp_path):
    ORANGE.save(path := tmp_path / "a.png", icc_profile=bytes(1_200_000))
    assert diagnose_image(path) is None
    np.testing.assert_array_equal(load_image(path, 8), ORANGE)


def test_image_problem_reports_a_failure_after_decoding(tmp_path, monkeypatch):
    def raise_error(image):
        raise ValueError("conversion failed")

    ORANGE.save(path := tmp_path / "a.png")
    monkeypatch.setattr(images, "convert_to_rgb", raise_error)
    assert diagnose_image(path) == "conversion failed"


def save_16_bit_png(path, samples):
    def encode_chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    height, width, channel_count = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {3: 2, 4: 6}[channel_count], 0, 0, 0)
    rows = samples.astype(">u2").view(np.uint8).reshape(height, -1)
    filtered = np.diff(rows, axis=0, prepend=np.uint8(0))  # PNG filter 2 subtracts the row above
    scanlines = b"".join(b"\x02" + row.tobytes() for row in filtered)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(scanlines)), (b"IEND", b"")]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks))


def save_16_bit_tiff(path, samples, compress=False):
    height, width, channel_count = samples.shape
    data = samples.astype("<u2").tobytes()
    data = zlib.compress(data) if compress else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if compress else 1, 262: 2, 273: 128}
    tags |= {277: channel_count, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries
    path.write_bytes(header.ljust(128, b"\0") + data)


def save_compressed_16_bit_tiff(path, samples):
    save_16_bit_tiff(path, samples, compress=True)


@pytest.mark.parametrize("save", [save_16_bit_png, save_16_bit_tiff, save_compressed_16_bit_tiff])
@pytest.mark.parametrize("bit_count", [10, 12, 14, 16])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_high_bit_depth_color_matches_its_8_bit_equivalent(tmp_path, save, bit_count, has_alpha):
    expected = np.random.default_rng(0).integers(0, 256, (16, 16, 3))
    samples = expected << (bit_count - 8)
    if has_alpha:
        samples = np.dstack([samples, np.full((16, 16), 2**16 - 1)])
    save(path := tmp_path / "image", samples)
    assert (diagnose_image(path), has_high_bit_depth(path)) == (None, True)
    np.testing.assert_array_equal(load_image(path, 16), expected)


@pytest.mark.parametrize(("side", "problem"), [(15_811, "truncated"), (15_812, "limit of 250,")])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_pixel_limit_is_checked_from_the_header(tmp_path, side, problem):
    (tmp_path / "large.pbm").write_text(f"P4 {side} {side} ")
    assert problem in diagnose_image(tmp_path / "large.pbm")


PIXELS_8_BIT = np.random.default_rng(0).integers(20, 236, (16, 16))


def save_tiff(path, values):
    """Pillow writes few TIFF sample formats, so this patches the SampleFormat tag."""
    raw = {1: np.uint8, 2: np.uint16, 4: np.float32}[values.itemsize]
    Image.fromarray(values.view(raw)).save(path, tiffinfo={339: 3 if raw is np.float32 else 1})
    entry = b"\x53\x01\x03\x00\x01\x00\x00\x00"  # tag 339, one short
    before, after = path.read_bytes().split(entry, 1)
    path.write_bytes(before + entry + bytes([" uif".index(values.dtype.kind)]) + after[1:])


@pytest.mark.parametrize(
    "values",
    [
        *(np.uint16(PIXELS_8_BIT << bits) for bits in (0, 2, 4, 6, 8)),
        np.int32(PIXELS_8_BIT),
        np.int32(PIXELS_8_BIT * 257),
        np.int32(PIXELS_8_BIT << 23),
        np.uint32(PIXELS_8_BIT << 24),
        np.int8(PIXELS_8_BIT - 128),
        *(np.int16((PIXELS_8_BIT - 128) << bits) for bits in (0, 4, 8)),
        np.int32((PIXELS_8_BIT - 128) << 24),
        np.float32(PIXELS_8_BIT),
        np.float32(PIXELS_8_BIT / 255),
        np.float32(PIXELS_8_BIT / 127.5 - 1),
    ],
    ids=lambda values: f"{values.dtype} to {values.max():.4g}",
)
def test_high_bit_depth_gray_matches_its_8_bit_equivalent(tmp_path, values):
    save_tiff(path := tmp_path / "a.tif", values)
    assert (diagnose_image(path), has_high_bit_depth(path)) == (None, True)
    np.testing.assert_allclose(load_image(path, 16)[..., 0], PIXELS_8_BIT, atol=1)


@pytest.mark.parametrize(
    "values",
    [
        np.float32((PIXELS_8_BIT - 128) / 50),
        np.float32(PIXELS_8_BIT / 1e6),
        np.int16(PIXELS_8_BIT * 16 - 1024),
    ],
)
def test_nonstandard_range_is_stretched_to_8_bits(tmp_path, values):
    save_tiff(tmp_path / "a.tif", values)
    loaded = load_image(tmp_path / "a.tif", 16)[..., 0]
    assert np.ptp(loaded) > 220
    assert np.corrcoef(loaded.ravel(), PIXELS_8_BIT.ravel())[0, 1] > 0.999


def test_dark_image_stays_dark_and_non_finite_samples_are_ignored(tmp_path):
    save_tiff(tmp_path / "dark.tif", np.uint16(PIXELS_8_BIT // 8 * 257))
    np.testing.assert_array_equal(load_image(tmp_path / "dark.tif", 16)[..., 0], PIXELS_8_BIT // 8)
    non_finite = np.float32(PIXELS_8_BIT / 255)
    non_finite[0, :2] = np.nan, np.inf
    save_tiff(tmp_path / "non_finite.tif", non_finite)
    np.testing.assert_array_equal(
        load_image(tmp_path / "non_finite.tif", 16)[1:, :, 0], PIXELS_8_BIT[1:]
    )


def test_heic_loads_or_reports_the_missing_extra(tmp_path, monkeypatch):
    pillow_heif.from_pillow(ORANGE.resize((64, 64))).save(tmp_path / "IMG_1.HEIC")
    (path,) = find_images(tmp_path)
    np.testing.assert_allclose(load_image(path, 1)[0, 0], (200, 100, 0), atol=4)
    path.write_bytes(path.read_bytes()[:-20])
    assert diagnose_image(path)

    monkeypatch.setattr(images, "_register_heif_opener", lambda: False)
    path.write_bytes(b"an unregistered format")
    assert "needs the heic extra" in diagnose_image(path)


def test_find_images_detects_headers_and_reports_hidden_images(tmp_path, capsys):
    (directory := tmp_path / "photos").mkdir()
    for name in ("elsewhere.png", "photos/download", "photos/a.jpg_large", "photos/.hidden.png"):
        ORANGE.save(tmp_path / name, "PNG")
    for name in ("raw.CR3", "notes.txt", "._a.jpg"):
        (directory / name).write_text("BM is how a bitmap starts")
    (directory / "up").symlink_to(tmp_path)
    paths = find_images(directory)
    assert [path.name for path in paths] == ["a.jpg_large", "download", "raw.CR3", "elsewhere.png"]
    assert "Hidden images skipped: 1." in capsys.readouterr().err
