"""The reader of Parquet files, which either name their images or embed them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from captioner.data.readers.columns import FILE_NAMES
from captioner.data.readers.examples import EmbeddedSample, ReadOptions, Row, SourceLocation
from captioner.data.readers.values import (
    get_nested,
    is_image_name,
    iterate_leaves,
    normalize_name,
)
from captioner.errors import InputError, import_optional
from captioner.io.console import track_progress

BATCH_SIZE = 64


def read_parquet(path: Path, options: ReadOptions) -> Iterator[Row]:
    arrow, parquet = (
        import_optional(name, "parquet", path) for name in ("pyarrow", "pyarrow.parquet")
    )
    try:
        with path.open("rb") as file:  # Arrow could interpret a file name as a URL
            table = parquet.ParquetFile(file)
            # Nanosecond timestamps have no Python type, and no column of times is needed.
            names = [f.name for f in table.schema_arrow if not arrow.types.is_temporal(f.type)]
            batches = table.iter_batches(BATCH_SIZE, columns=names)
            records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, values in enumerate(records, 1):
                yield Row(SourceLocation(path, number, ""), values)
    except (OSError, ValueError, arrow.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def find_embedded_columns(path: Path, options: ReadOptions) -> list[str]:
    """Returns the paths of Hugging Face's `{"bytes": ...}` columns, and of binary image columns."""
    columns = {}
    for row in itertools.islice(read_parquet(path, options), BATCH_SIZE):
        for leaf_path, value in iterate_leaves(row.values):
            column = leaf_path.removesuffix(".bytes")
            name = column.rpartition(".")[2]
            has_image_name = (
                "image" in name or normalize_name(name) in FILE_NAMES or is_image_name(f".{name}")
            )
            is_image = column != leaf_path or column == options.image_column or has_image_name
            if is_image and isinstance(value, bytes) and value:
                columns[column] = None
    return list(columns)


def read_embedded_samples(
    paths: Sequence[Path], options: ReadOptions, store_image: Callable[[bytes], str]
) -> Iterator[tuple[list[EmbeddedSample], str]]:
    """Yields each shard's samples and caption column. Passes the images to `store_image`."""
    for path in paths:
        samples = _extract_images(path, options, store_image)
        yield list(track_progress(samples, path.name, "image")), options.caption_column


def _extract_images(
    path: Path, options: ReadOptions, store_image: Callable[[bytes], str]
) -> Iterator[EmbeddedSample]:
    columns = find_embedded_columns(path, options)
    column = options.image_column or ("image" if "image" in columns else "")
    if not column and len(columns) > 1:
        raise InputError(
            f"{path}: ambiguous image column: set image_column to {' or '.join(columns)}."
        )
    column = column or "".join(columns)
    for row in read_parquet(path, options):
        try:
            cell = get_nested(row.values, column) if columns else None
        except ValueError as error:
            raise InputError(f"{row.location}: {error}.") from error
        if isinstance(cell, list) and len(cell) > 1:
            raise InputError(f"{row.location}: expected one image per row, got {len(cell)}.")
        image = cell[0] if isinstance(cell, list) and cell else cell
        image = image if isinstance(image, dict) else {"bytes": image}
        names = [value for key, value in row.values.items() if normalize_name(key) in FILE_NAMES]
        name = next((x for x in (*names, image.get("path")) if x and isinstance(x, str)), None)
        # A row without bytes gets an empty file, which is later reported as unreadable.
        content = image.get("bytes")
        content = content if isinstance(content, bytes) else b""
        yield EmbeddedSample(
            row._replace(values=_drop_bytes(row.values)), name, store_image(content)
        )


def _drop_bytes(value: Any) -> Any:
    """Returns `value` without binary data, so that a shard's images are not all held in memory."""
    if isinstance(value, dict):
        return {key: _drop_bytes(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(_drop_bytes, value))
    return None if isinstance(value, bytes) else value
