"""SigLIP's text tower, with a persistent cache of text embeddings."""

import contextlib
import functools
import sqlite3
import string
from collections.abc import Callable, Generator, Sequence

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from tokenizers import Tokenizer

from captioner.encoders import hub, siglip
from captioner.encoders.siglip import HIDDEN_SIZE, LAYER_COUNT, REPOSITORY, REVISION, EncoderLayer
from captioner.errors import InputError
from captioner.io.console import track_progress
from captioner.io.files import get_cache_directory
from captioner.layers import Linear
from captioner.runtime import sharding
from captioner.runtime.compiler import get_transformer_encoder_options
from captioner.runtime.precision import get_arithmetic_name

FORMAT_VERSION = 1
VOCAB_SIZE, SEQUENCE_LENGTH = 32_000, 64
EOS_TOKEN = 1
"""Also the padding token."""
BATCH_SIZE = 8
"""Per device."""
MAX_CACHED_TEXTS = 2**17
"""The size of the in-memory cache, which takes about 200 MB."""


class SiglipTextTower(nnx.Module):
    def __init__(self, precision: str, rngs: nnx.Rngs):
        self.token_embedding = nnx.Embed(VOCAB_SIZE, HIDDEN_SIZE, rngs=rngs)
        self.position_embedding = nnx.Embed(SEQUENCE_LENGTH, HIDDEN_SIZE, rngs=rngs)
        self.layers = nnx.List([EncoderLayer(precision, rngs) for _ in range(LAYER_COUNT)])
        self.final_layer_norm = nnx.LayerNorm(HIDDEN_SIZE, rngs=rngs)
        self.head = Linear(HIDDEN_SIZE, HIDDEN_SIZE, precision, rngs)

    def __call__(self, tokens: Int[Array, "batch length"]) -> Float[Array, "batch features"]:
        """SigLIP pools the last position and has no attention mask, so padding is required."""
        x = self.token_embedding(tokens) + self.position_embedding.embedding[...]
        *layers, last_layer = self.layers
        for layer in layers:
            x = layer(x)
        pooled = last_layer(x, query_start=SEQUENCE_LENGTH - 1)[:, 0]
        return self.head(self.final_layer_norm(pooled))


class TextEmbedder:
    """Unit vectors in the space of the vision tower's region 0. Results are cached by text."""

    def __init__(self, precision: str):
        self._precision = precision
        self._embeddings: dict[str, np.ndarray] = {}
        self._persisted_texts: set[str] = set()

    def __call__(
        self, texts: Sequence[str], persist: bool = True
    ) -> Float[np.ndarray, "texts features"]:
        """With `persist`, the embeddings are stored. Pass False for texts that will not recur."""
        if len(self._embeddings) > MAX_CACHED_TEXTS:
            self._embeddings, self._persisted_texts = {}, set()
        texts = list(map(_canonicalize_text, texts))
        if persist:
            self._read_from_database(set(texts) - self._persisted_texts)
        missing = [text for text in dict.fromkeys(texts) if text not in self._embeddings]
        batch_size = BATCH_SIZE * jax.local_device_count()
        starts = range(0, len(missing), batch_size)
        for start in track_progress(
            starts, "Embedding text", "text", unit_scale=batch_size, disable=not persist
        ):
            batch = missing[start : start + batch_size]
            self._embeddings |= zip(batch, self._embed(batch, batch_size), strict=False)
            if persist:
                self._write_to_database(set(batch))  # a killed process loses at most one batch
        if persist:
            self._write_to_database(set(texts) - self._persisted_texts)
        vectors = [self._embeddings[text] for text in texts]
        return np.array(vectors, np.float32).reshape(-1, HIDDEN_SIZE)

    def _read_from_database(self, texts: set[str]) -> None:
        with self._open_database() as database:
            for text in texts:
                for (row,) in database.execute("SELECT row FROM texts WHERE text = ?", [text]):
                    self._embeddings[text] = np.frombuffer(row, np.float16)
                    self._persisted_texts.add(text)

    def _write_to_database(self, texts: set[str]) -> None:
        with self._open_database() as database:
            rows = [(text, self._embeddings[text].tobytes()) for text in texts]
            database.executemany("INSERT OR IGNORE INTO texts VALUES (?, ?)", rows)
        self._persisted_texts |= texts

    def _embed(self, texts: list[str], batch_size: int) -> np.ndarray:
        # Padding to `batch_size` gives one compilation, and the same rounding for every text.
        tokens = np.full((batch_size, SEQUENCE_LENGTH), EOS_TOKEN, np.int32)
        for row, text in zip(tokens, texts, strict=False):
            ids = self._tokenizer.encode(text, add_special_tokens=False).ids[: SEQUENCE_LENGTH - 1]
            row[: len(ids)] = ids
        vectors = np.asarray(self._tower(tokens))
        return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float16)

    @contextlib.contextmanager
    def _open_database(self) -> Generator[sqlite3.Connection]:
        name = f"siglip-{REVISION[:7]}-{get_arithmetic_name(self._precision)}.sqlite"
        path = get_cache_directory() / f"texts-v{FORMAT_VERSION}" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with contextlib.closing(sqlite3.connect(path, timeout=60)) as database, database:
                database.execute(
                    "CREATE TABLE IF NOT EXISTS texts (text TEXT PRIMARY KEY, row BLOB)"
                )
                yield database
        except sqlite3.Error as error:
            raise InputError(
                f"Cannot use the text embedding cache {path}, which is safe to delete: {error}."
            ) from error

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(hub.fetch_file(REPOSITORY, REVISION, "tokenizer.json"))

    @functools.cached_property
    def _tower(self) -> Callable[[np.ndarray], Array]:
        published = hub.download_tensors(REPOSITORY, REVISION, "text_model.")
        tower = siglip.build_tower(lambda: SiglipTextTower(self._precision, nnx.Rngs(0)), published)
        graph, weights = nnx.split(tower)
        return sharding.jit_on_local_devices(
            lambda state, tokens: nnx.merge(graph, state)(tokens),
            weights,
            get_transformer_encoder_options(self._precision),
        )


_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _canonicalize_text(text: str) -> str:
    """Lowercases `text` and removes ASCII punctuation, as in SigLIP's training."""
    text = " ".join(text.lower().translate(_PUNCTUATION).split())
    return text.encode(errors="ignore").decode()  # drops lone surrogates, which JSON allows


get_text_embedder = functools.cache(TextEmbedder)
"""One instance per precision, so that a process loads the tower once."""
