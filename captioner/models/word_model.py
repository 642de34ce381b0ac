"""A model that is trained from scratch: a frozen encoder, a network and a word vocabulary."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from captioner.encoders import Encoder
from captioner.encoders.cache import FeatureCache
from captioner.layers import prepare_for_inference
from captioner.models.architecture import Architecture
from captioner.models.dropout import NO_DROPOUT, Dropout
from captioner.models.interface import CaptionModel, Reading, Weights
from captioner.models.kinds import transformer
from captioner.models.packing import PackedCaptions
from captioner.models.recurrent import Recurrent
from captioner.models.regions import get_region_mask
from captioner.models.vocabulary import Vocabulary
from captioner.runtime.precision import INT8
from decoding import Layout, SearchSpace
from decoding.types import gather_beams


class DecodingState(NamedTuple):
    network_state: Any
    cumulative_attention: Float[Array, "batch width regions"]
    """Each hypothesis's attention weights, summed over the steps so far."""
    region_mask: Bool[Array, "batch 1 regions"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class WordModel(CaptionModel):
    encoder: Encoder = dataclasses.field(metadata={"static": True}, repr=False)
    architecture: Architecture = dataclasses.field(metadata={"static": True})
    vocabulary: Vocabulary = dataclasses.field(metadata={"static": True}, repr=False)
    weights: Weights = dataclasses.field(repr=False)
    is_quantized: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def tokenizer(self) -> Vocabulary:
        return self.vocabulary

    @property
    def max_length(self) -> int:
        return self.architecture.max_length

    @property
    def precision(self) -> str:
        return INT8 if self.is_quantized else self.architecture.precision

    @property
    def has_batched_state(self) -> bool:
        return self.architecture.network_class.start in (transformer.Model.start, Recurrent.start)

    @property
    def supports_prefix_trees(self) -> bool:
        return self.architecture.network_class.__call__ is transformer.Model.__call__

    def get_feature_caches(self) -> list[FeatureCache]:
        return [FeatureCache(self.encoder, self.architecture.precision)]

    def init_params(self, seed: int, sample_features: np.ndarray) -> Weights:
        return self.architecture.init_params(seed, sample_features)

    def with_weights(self, weights: Weights) -> "WordModel":
        return dataclasses.replace(self, weights=weights)

    def build_search_space(self, features: Float[Array, "batch regions features"]) -> SearchSpace:
        network = self.architecture.build_network(self.weights)
        prepare_for_inference(network, self.is_quantized)

        def init_state(memory: Any, width: int) -> DecodingState:
            batch_size, region_count, _ = features.shape
            return DecodingState(
                cumulative_attention=jnp.zeros((batch_size, width, region_count)),
                network_state=network.start(memory, width),
                region_mask=get_region_mask(features)[:, None],
            )

        def decode_step(
            state: DecodingState, tokens: Array, position: Array
        ) -> tuple[Array, DecodingState]:
            logits, attention, network_state = network.step(state.network_state, tokens, position)
            return logits, state._replace(
                network_state=network_state,
                cumulative_attention=state.cumulative_attention + attention,
            )

        def reorder_state(state: DecodingState, parents: Array) -> DecodingState:
            return state._replace(
                network_state=network.reorder(state.network_state, parents),
                cumulative_attention=gather_beams(state.cumulative_attention, parents),
            )

        return SearchSpace(
            step=decode_step,
            state=network.encode(features),
            layout=Layout(init_state, reorder_state),
            max_length=self.max_length,
            bos=self.vocabulary.bos,
            eos=self.vocabulary.eos,
        )

    def get_cumulative_attention(self, state: DecodingState) -> Float[Array, "batch width regions"]:
        return jnp.where(state.region_mask, state.cumulative_attention, 1)

    def run_teacher_forcing(
        self, features: Array, packed: PackedCaptions, width: int, dropout: Dropout = NO_DROPOUT
    ) -> Reading:
        network = self.architecture.build_network(self.weights)
        if self.is_quantized:
            prepare_for_inference(network, quantize=True)
        return network.read(network.encode(features, dropout), packed, width, dropout)
