"""The demo's synthetic data: drawings of a few shapes, each described in five ways.

Like human captions, each one samples its subject, wording and level of detail independently. So the
most probable caption is not the one with the highest consensus, and the most probable next word
need not lead to the most probable caption.
"""

import random
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from PIL import Image, ImageDraw

from captioner.io.console import track_progress
from captioner.io.files import get_cache_directory, write_json

VERSION = 1
"""Increment it when the scenes change, to invalidate the cached ones."""
GRID_SIZE, CELL_PIXELS = 4, 24
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 70),
    "blue": (50, 90, 230),
    "yellow": (240, 215, 40),
    "purple": (150, 60, 200),
    "pink": (250, 140, 190),
}
BACKGROUNDS = {"black": (20, 20, 20), "grey": (70, 70, 70)}
NOUNS = {
    "circle": ("circle", "circle", "disc"),
    "square": ("square", "square", "box"),
    "triangle": ("triangle", "triangle", "wedge"),
    "ring": ("ring", "ring", "hoop"),
    "cross": ("cross", "cross", "plus"),
}


class Shape(NamedTuple):
    kind: str
    colour: str
    is_large: bool
    row: int
    column: int


def generate_scenes(count: int) -> Path:
    """Returns the annotation file of `count` scenes, which are generated once and cached."""
    directory = get_cache_directory() / f"scenes-v{VERSION}-{count}"
    directory.mkdir(parents=True, exist_ok=True)
    annotations = directory / "dataset.json"
    with FileLock(directory / "lock"):
        if not annotations.exists():
            indices = track_progress(range(count), "Drawing scenes", "scene")
            entries = [_generate_scene(index, directory) for index in indices]
            write_json(annotations, {"images": entries})
    return annotations


def _generate_scene(index: int, directory: Path) -> dict:
    """Writes one scene's image, and returns its entry in the Karpathy format."""
    rng = random.Random(index)
    background = rng.choice(list(BACKGROUNDS))
    cells = rng.sample(range(GRID_SIZE**2), rng.choice([2, 3]))
    shapes = []
    for cell in cells:
        kind, colour = rng.choice(list(NOUNS)), rng.choice(list(COLOURS))
        shapes.append(Shape(kind, colour, cell == cells[0], *divmod(cell, GRID_SIZE)))
    _render_shapes(shapes, background, rng).save(directory / f"{index}.png", compress_level=1)
    return {
        "filename": f"{index}.png",
        "imgid": index,
        "split": {0: "test", 1: "val"}.get(index % 10, "train"),
        "sentences": [{"raw": _sample_caption(shapes, background, rng)} for _ in range(5)],
    }


def _render_shapes(shapes: list[Shape], background: str, rng: random.Random) -> Image.Image:
    image = Image.new(
        "RGB", (GRID_SIZE * CELL_PIXELS, GRID_SIZE * CELL_PIXELS), BACKGROUNDS[background]
    )
    canvas = ImageDraw.Draw(image)
    for shape in shapes:
        x = (shape.column + 0.5) * CELL_PIXELS + rng.randint(-1, 1)
        y = (shape.row + 0.5) * CELL_PIXELS + rng.randint(-1, 1)
        radius, colour = 11 if shape.is_large else 7, COLOURS[shape.colour]
        box = (x - radius, y - radius, x + radius, y + radius)
        match shape.kind:
            case "circle":
                canvas.ellipse(box, colour)
            case "square":
                canvas.rectangle(box, colour)
            case "triangle":
                canvas.polygon([(x, y - radius), (x - radius, y + radius), box[2:]], colour)
            case "ring":
                canvas.ellipse(box, outline=colour, width=3)
            case "cross":
                canvas.line((x - radius, y, x + radius, y), colour, width=5)
                canvas.line((x, y - radius, x, y + radius), colour, width=5)
    return image


def _sample_caption(shapes: list[Shape], background: str, rng: random.Random) -> str:
    subject = shapes[0] if rng.random() < 0.7 else rng.choice(shapes)
    other = rng.choice([shape for shape in shapes if shape != subject])
    first, second = _sample_noun_phrase(subject, rng), _sample_noun_phrase(other, rng)
    vertical = "top" if subject.row < GRID_SIZE / 2 else "bottom"
    side = "left" if subject.column < GRID_SIZE / 2 else "right"
    count = "two" if len(shapes) == 2 else "three"
    body = rng.choice(
        [
            *[f"{first} {_sample_relation(subject, other, rng)} {second}"] * 5,
            f"{first} and {second}",
            f"{first} at the {vertical} {side}",
            f"{first} near the {vertical} {side}",
            f"{count} shapes including {first}",
        ]
    )
    prefix = rng.choice(["", "", "", "", "there is ", "a picture of ", "a drawing of "])
    suffix = rng.choice(["", "", "", f" on a {background} background"])
    return f"{prefix}{body}{suffix}.".replace("there is t", "there are t").capitalize()


def _sample_noun_phrase(shape: Shape, rng: random.Random) -> str:
    size = rng.choice(["large ", "big "] if shape.is_large else ["small ", "little "])
    size = size if rng.random() < 0.45 else ""
    colour = f"{shape.colour} " if rng.random() < 0.7 else ""
    return f"a {size}{colour}{rng.choice(NOUNS[shape.kind])}"


def _sample_relation(subject: Shape, other: Shape, rng: random.Random) -> str:
    row_offset, column_offset = subject.row - other.row, subject.column - other.column
    if abs(row_offset) >= abs(column_offset):
        return rng.choice(["below", "under"] if row_offset > 0 else ["above", "over"])
    side = "right" if column_offset > 0 else "left"
    return rng.choice([f"to the {side} of", f"{side} of", "beside"])
