"""Image-text similarity: CLIPScore and RefCLIPScore (Hessel et al., 2021), with SigLIP."""

import hashlib
from collections.abc import Sequence

import numpy as np

from captioner.errors import InputError, format_item_list
from captioner.metrics.interface import Corpus, Metric, PerImageStatistics, safe_divide

MIN_COSINE, MAX_COSINE = -0.2, 0.2
"""The cosine similarities that map to 0 and 100: approximately their range on COCO."""
RETRIEVAL_BATCH_SIZE = 1024
"""The number of captions compared with all images in one matrix product."""


class ImageText(Metric):
    """`image_text` is the rescaled cosine similarity of caption and image. `ref_image_text` is its
    harmonic mean with the caption's highest cosine similarity to a reference. `retrieval` is
    text-to-image recall@1 over the corpus."""

    columns = ("image_text", "ref_image_text", "retrieval")
    scale = 100

    def __init__(self, corpus: Corpus):
        super().__init__(corpus)
        paths = corpus.image_paths("image_text")
        # These modules import JAX, so they load lazily. The images are encoded here and not on the
        # first call, because in a multi-host run all hosts must encode together.
        from captioner.encoders import siglip, siglip_text
        from captioner.encoders.cache import FeatureCache
        from captioner.runtime import precision

        cache = FeatureCache(siglip.ENCODER, precision.resolve_precision("auto"))
        if errors_by_path := cache.find_unreadable_images(dict.fromkeys(paths)):
            details = format_item_list(
                [f"{path}: {error}" for path, error in errors_by_path.items()], 10
            )
            raise InputError(f"Metric image_text cannot read these images:{details}")
        features = cache.load_features(paths)
        embeddings = features.table[features.rows, 0].astype(np.float32)
        self._image_embeddings = embeddings / np.linalg.norm(embeddings, axis=-1, keepdims=True)
        self._embed_texts = siglip_text.get_text_embedder(cache.precision)
        image_digest = hashlib.sha256(b"".join(map(cache.get_file_key, paths))).hexdigest()
        self.identity = f"{siglip.ENCODER.identity}, {MIN_COSINE} to {MAX_COSINE}, {image_digest}"

    def __call__(self, images: Sequence[int], captions: Sequence[str]) -> PerImageStatistics:
        embeddings = self._embed_texts(captions)
        return {
            column: self._score_column(column, np.array(images), embeddings)
            for column in self.columns
        }

    def each(self, images: Sequence[int], captions: Sequence[str], column: str) -> np.ndarray:
        return self._score_column(
            column, np.array(images), self._embed_texts(captions, persist=False)
        )

    def _score_column(self, column: str, images: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
        """`embeddings` are the captions' unit-norm text embeddings."""
        cosines = np.vecdot(self._image_embeddings[images], embeddings).astype(float)
        if column == "retrieval":
            starts = range(RETRIEVAL_BATCH_SIZE, len(embeddings), RETRIEVAL_BATCH_SIZE)
            batches = np.split(embeddings, starts)
            max_cosines = [(batch @ self._image_embeddings.T).max(axis=-1) for batch in batches]
            # The tolerance covers rounding: the two products compute the same cosine differently.
            return 100.0 * (cosines >= np.concatenate(max_cosines) - 1e-6)
        image_scores = ((cosines - MIN_COSINE) / (MAX_COSINE - MIN_COSINE)).clip(0)
        if column == "image_text":
            return 100 * image_scores
        reference_scores = self._compute_max_reference_cosines(images, embeddings).clip(0)
        return 100 * safe_divide(
            2 * image_scores * reference_scores, image_scores + reference_scores
        )

    def _compute_max_reference_cosines(
        self, images: np.ndarray, embeddings: np.ndarray
    ) -> np.ndarray:
        """Embeds only the references of `images`, not those of the entire corpus."""
        reference_sets = [self.corpus.references[image] for image in images]
        flat_embeddings = self._embed_texts([text for texts in reference_sets for text in texts])
        boundaries = np.cumsum(list(map(len, reference_sets)))[:-1]
        pairs = zip(np.split(flat_embeddings, boundaries), embeddings, strict=True)
        return np.array([(references @ caption).max() for references, caption in pairs], float)
