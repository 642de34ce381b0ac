"""Builds the model, the encoder and the feature cache that a config describes."""

import dataclasses

from captioner.config import Config
from captioner.encoders import Encoder, load_encoder, smolvlm
from captioner.encoders.cache import FeatureCache
from captioner.encoders.repository import Repository
from captioner.models.architecture import Architecture
from captioner.models.interface import Weights
from captioner.models.pretrained.model import PretrainedModel
from captioner.models.vocabulary import Vocabulary
from captioner.models.word_model import WordModel
from captioner.runtime import precision


def build_model(
    config: Config, vocabulary: Vocabulary, max_length: int, params: Weights
) -> WordModel | PretrainedModel:
    """Returns the model with `params`. A pretrained model ignores `vocabulary`."""
    matmul_precision = precision.resolve_precision(config.precision)
    if config.model.is_pretrained:
        model = PretrainedModel.from_settings(
            config.model,
            params,
            max_length=max_length,
            is_length_fixed=bool(config.data.max_length),
            precision=matmul_precision,
        )
    else:
        encoder = load_encoder(config.data)
        architecture = Architecture(
            config=config.model,
            vocab=len(vocabulary),
            max_length=max_length,
            feature_shape=encoder.shape,
            precision=matmul_precision,
        )
        model = WordModel(
            encoder=encoder, architecture=architecture, vocabulary=vocabulary, weights=params
        )
    return dataclasses.replace(model, is_quantized=config.precision == precision.INT8)


def get_model_encoder(config: Config) -> Encoder:
    if config.model.is_pretrained:
        repository = Repository.open(config.model.base, config.model.revision)
        return smolvlm.get_encoder(repository, config.model)
    return load_encoder(config.data)


def get_feature_cache(config: Config) -> FeatureCache:
    return FeatureCache(get_model_encoder(config), precision.resolve_precision(config.precision))
