"""A model's weights at one training step, with the settings that are needed to use them."""

import dataclasses
import hashlib

import jax
import numpy as np

from captioner.config import Config
from captioner.encoders.preprocessing import LEGACY_PREPROCESSING, resolve_preprocessing
from captioner.encoders.repository import Repository
from captioner.models.factory import build_model
from captioner.models.interface import Weights
from captioner.models.pretrained.model import PretrainedModel
from captioner.models.vocabulary import Vocabulary
from captioner.models.word_model import WordModel
from captioner.storage.training_digest import TrainingDataDigest

EMPTY_VOCABULARY = Vocabulary(())


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Checkpoint:
    config: Config
    vocabulary: Vocabulary = EMPTY_VOCABULARY
    """Empty for a pretrained model, which uses its base model's tokenizer."""
    max_length: int
    """A pretrained model may decode beyond it, unless `config.data.max_length` is set."""
    weights: Weights
    """The trainable weights."""
    history: TrainingDataDigest | None = None
    """The training data's hashes, or None if they are unknown; see `backfill.py`."""
    stage: str = ""
    """Empty for randomly initialized weights."""
    step: int = 0
    score: float | None = None
    """The stage's `select_by` on validation, negated if lower is better. None unless this step was
    validated."""

    def __repr__(self) -> str:
        parameter_count = sum(weight.size for weight in self.weights.values())
        model, label = self.config.model, f"{self.stage} step {self.step:,}"
        if model.is_pretrained:
            return f"Checkpoint({label}: {model.base}, {parameter_count:,} trained weights)"
        return (
            f"Checkpoint({label}: {model.kind} on {self.config.data.encoder}, "
            f"{parameter_count:,} weights, {len(self.vocabulary):,} words)"
        )

    @property
    def model(self) -> WordModel | PretrainedModel:
        return build_model(self.config, self.vocabulary, self.max_length, self.weights)

    @property
    def digest(self) -> str:
        """Identifies the weights and, for a pretrained model, the settings that affect captions."""
        model = self.config.model
        is_legacy = model.preprocessing == LEGACY_PREPROCESSING.spec and not model.verbatim_captions
        if is_legacy or not model.is_pretrained:
            return self.legacy_digest
        spec = model.preprocessing
        if not spec:
            spec = resolve_preprocessing(Repository.open(model.base, model.revision), spec).spec
        return self._compute_digest(spec, bool(self.config.data.max_length))

    @property
    def legacy_digest(self) -> str:
        """The `digest` in workdirs that do not record `model.preprocessing`."""
        return self._compute_digest()

    def _compute_digest(self, *extra_settings: object) -> str:
        digest, model = hashlib.sha256(), self.config.model
        if model.is_pretrained:
            settings = (model.revision, model.prompt, model.tile, self.max_length, *extra_settings)
            digest.update(ascii(settings).encode())
        for leaf in jax.tree.leaves(self.weights):
            digest.update(np.asarray(leaf).tobytes())
        return digest.hexdigest()[:16]
