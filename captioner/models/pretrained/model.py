"""A language model that continues a prompt which contains an image's tokens.

The prompt is prefilled once per image. All of that image's hypotheses share its keys and values.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

import decoding
from captioner import config
from captioner.encoders import Encoder, smolvlm
from captioner.encoders.cache import FeatureCache
from captioner.encoders.repository import Repository
from captioner.errors import InputError
from captioner.layers import (
    Heads,
    dot_product_attention,
    dot_product_attention_with_logsumexp,
    prepare_for_inference,
)
from captioner.models.dropout import NO_DROPOUT, Dropout
from captioner.models.interface import CaptionModel, Reading, Weights
from captioner.models.kv_cache import KVCache
from captioner.models.packing import PackedCaptions, make_ancestor_mask
from captioner.models.pretrained import llama
from captioner.models.pretrained.tokenizer import BpeTokenizer, get_tokenizer
from captioner.runtime.precision import INT8
from decoding.types import gather_beams

TEXT_PREFIX = "model.text_model."
MIN_REMATERIALIZED_LENGTH = 384
"""From this sequence length on, training recomputes activations to save memory."""
CACHE_BUCKET_THRESHOLD = 512
"""A KV cache with more slots than this is read at the shortest of several static lengths."""
KeysAndValues = tuple[Heads, Heads]
Features = Float[Array, "batch regions features"]


class DecodeState(NamedTuple):
    prompt_cache: list[KeysAndValues]
    cache: KVCache
    attention: Float[Array, "batch width regions"]
    """Each hypothesis's cumulative attention to each image token, in the last layer."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedModel(CaptionModel):
    encoder: Encoder = dataclasses.field(metadata={"static": True}, repr=False)
    bpe: BpeTokenizer = dataclasses.field(metadata={"static": True}, repr=False)
    llama_config: llama.LlamaConfig = dataclasses.field(metadata={"static": True})
    settings: config.Model = dataclasses.field(metadata={"static": True})
    length_limit: int = dataclasses.field(metadata={"static": True})
    is_length_fixed: bool = dataclasses.field(metadata={"static": True})
    base_weights: Weights = dataclasses.field(repr=False)
    weights: Weights = dataclasses.field(repr=False)
    """The trainable weights: adapters, or the full language model. Empty before fine-tuning."""
    is_quantized: bool = dataclasses.field(default=False, metadata={"static": True})

    supports_prefix_trees, budget = True, 64

    @classmethod
    def from_settings(
        cls,
        settings: config.Model,
        weights: Weights,
        *,
        max_length: int,
        is_length_fixed: bool,
        precision: str,
    ) -> "PretrainedModel":
        repository = Repository.open(settings.base, settings.revision)
        has_all_weights = llama.EMBEDDING_WEIGHT in weights
        return cls(
            encoder=smolvlm.get_encoder(repository, settings),
            bpe=get_tokenizer(repository, settings.verbatim_captions),
            llama_config=llama.LlamaConfig.from_text_config(
                repository.config["text_config"], precision
            ),
            settings=settings,
            length_limit=max_length,
            is_length_fixed=is_length_fixed,
            base_weights={} if has_all_weights else load_base_weights(repository, precision),
            weights=weights,
        )

    @property
    def tokenizer(self) -> BpeTokenizer:
        return self.bpe

    @property
    def max_length(self) -> int:
        return self.length_limit

    @property
    def can_exceed_max_length(self) -> bool:
        return not self.is_length_fixed

    @property
    def precision(self) -> str:
        return INT8 if self.is_quantized else self.llama_config.precision

    @property
    def image_cost(self) -> int:
        return self.encoder.shape[0] + sum(map(len, self.bpe.encode_prompt(self.settings.prompt)))

    def get_feature_caches(self) -> list[FeatureCache]:
        return [FeatureCache(self.encoder, self.llama_config.precision)]

    def init_params(self, seed: int, sample: Features) -> Weights:
        if rank := self.settings.lora_rank:
            return llama.init_adapters(self.base_weights, rank, jax.random.key(seed))
        repository = Repository.open(self.settings.base, self.settings.revision)
        return load_base_weights(repository, "float32")

    def with_weights(self, weights: Weights) -> "PretrainedModel":
        return dataclasses.replace(self, weights=weights)

    def with_max_length(self, max_length: int) -> "PretrainedModel":
        return dataclasses.replace(self, length_limit=max_length, is_length_fixed=True)

    def build_search_space(self, features: Features) -> decoding.SearchSpace:
        network = self._build_network()
        prompt, image_slice = self._embed_prompt(network, features)
        prompt_length = prompt.shape[1]
        positions = jnp.arange(prompt_length)[None]
        _, layer_outputs = network(prompt, positions, self._make_tree_attention(network, positions))
        prompt_cache = jax.tree.map(
            lambda x: x.astype(self.llama_config.precision),
            [keys_and_values for keys_and_values, _ in layer_outputs],
        )

        def init_state(prompt_cache: list[KeysAndValues], width: int) -> DecodeState:
            cache = KVCache.create_empty(prompt_cache, width, self.max_length)
            attention = jnp.zeros((len(features), width, features.shape[1] - 1))
            return DecodeState(prompt_cache, cache, attention)

        def decode_step(
            state: DecodeState, tokens: Array, position: Array
        ) -> tuple[Array, DecodeState]:
            cache = state.cache.assign_slots(position)
            attention_functions = [
                Partial(_attend_to_cache, cache._replace(layers=[layer]), prompt_layer, position)
                for layer, prompt_layer in zip(cache.layers, state.prompt_cache, strict=True)
            ]
            hidden, layer_outputs = network(
                network.embed_tokens(tokens),
                prompt_length + position[None, None],
                attention_functions,
            )
            cache = cache._replace(layers=[layer for layer, _ in layer_outputs])
            _, last_attention = layer_outputs[-1]
            attention = state.attention + last_attention[..., image_slice]
            next_state = DecodeState(state.prompt_cache, cache, attention)
            return self._compute_logits(network, hidden), next_state

        def reorder_state(state: DecodeState, parents: Array) -> DecodeState:
            cache, attention = (
                state.cache.reorder_ancestors(parents),
                gather_beams(state.attention, parents),
            )
            return DecodeState(state.prompt_cache, cache, attention)

        return decoding.SearchSpace(
            step=decode_step,
            state=prompt_cache,
            layout=decoding.Layout(init_state, reorder_state),
            max_length=self.max_length,
            bos=self.bpe.bos,
            eos=self.bpe.eos,
        )

    def get_cumulative_attention(self, state: DecodeState) -> Float[Array, "batch width regions"]:
        return jnp.pad(state.attention, ((0, 0), (0, 0), (1, 0)), constant_values=1)

    def run_teacher_forcing(
        self, features: Features, packed: PackedCaptions, width: int, dropout: Dropout = NO_DROPOUT
    ) -> Reading:
        network = self._build_network()
        prompt, image_slice = self._embed_prompt(network, dropout.drop_features(features))
        batch_size, prompt_length, _ = prompt.shape
        prompt_positions = jnp.broadcast_to(jnp.arange(prompt_length), (batch_size, prompt_length))
        positions = jnp.concatenate([prompt_positions, prompt_length + packed.positions], axis=1)
        hidden, layer_outputs = network(
            jnp.concatenate([prompt, network.embed_tokens(packed.inputs)], axis=1),
            positions,
            self._make_tree_attention(network, positions),
            dropout,
            rematerialize=positions.shape[1] >= MIN_REMATERIALIZED_LENGTH,
        )
        _, last_attention = layer_outputs[-1]
        image_attention = last_attention[:, prompt_length:, image_slice]
        return Reading(
            packed=packed,
            width=width,
            logits=self._compute_logits(network, hidden[:, prompt_length:]),
            attention=jnp.pad(image_attention, ((0, 0), (0, 0), (1, 0))),
        )

    def _build_network(self) -> llama.Llama:
        network = llama.Llama(self.base_weights | self.weights, self.llama_config)
        prepare_for_inference(network, self.is_quantized)
        return network

    def _embed_prompt(self, network: llama.Llama, features: Features) -> tuple[Array, slice]:
        """Returns the prompt's embeddings, and the slice of them that holds the image tokens."""
        prefix, suffix = (
            network.embed_tokens(jnp.tile(jnp.array(tokens), (len(features), 1)))
            for tokens in self.bpe.encode_prompt(self.settings.prompt)
        )
        prompt = jnp.concatenate([prefix, features[:, 1:].astype(jnp.float32), suffix], axis=1)
        return prompt, slice(prefix.shape[1], prompt.shape[1] - suffix.shape[1])

    def _make_tree_attention(
        self, network: llama.Llama, positions: Array
    ) -> list[llama.AttentionFunction]:
        """For every layer, causal attention in which each token attends to its ancestors."""
        attend = _get_masked_attention(self.llama_config.precision)
        return [Partial(attend, make_ancestor_mask(positions))] * len(network.layers)

    def _compute_logits(self, network: llama.Llama, hidden: Array) -> Array:
        logits = network.compute_logits(hidden)
        if not self.bpe.extra_eos_tokens:
            return logits
        # Losses sum over the vocabulary, so the logits of the extra EOS tokens must stay finite.
        min_logits = logits.min(axis=-1, keepdims=True)
        merged_logits = decoding.merge_eos_logits(logits, self.bpe.eos, self.bpe.extra_eos_tokens)
        return jnp.maximum(merged_logits, min_logits)


@functools.cache  # one function object per precision, so that layers are traced once
def _get_masked_attention(precision: str) -> functools.partial:
    return functools.partial(_attend_with_mask, precision)


def _attend_with_mask(
    precision: str,
    attention_mask: Bool[Array, "#batch length length"],
    queries: Heads,
    keys: Heads,
    values: Heads,
) -> tuple[Heads, tuple[KeysAndValues, Array]]:
    output, attention_weights = dot_product_attention(
        queries, keys, values, attention_mask, precision
    )
    return output, ((keys, values), attention_weights.mean(axis=1))


def _attend_to_cache(
    cache: KVCache,
    prompt_cache: KeysAndValues,
    position: Array,
    queries: Heads,
    keys: Heads,
    values: Heads,
) -> tuple[Heads, tuple[KeysAndValues, Array]]:
    """Attends to the prompt and to the generated tokens, and merges the two by their logsumexp."""
    cache_layer = cache.write_keys_and_values(cache.layers[0], (keys, values), position)
    caption_output, caption_logsumexp = cache.attend_with_logsumexp(
        cache_layer, position, queries, CACHE_BUCKET_THRESHOLD
    )
    prompt_output, prompt_weights, prompt_logsumexp = dot_product_attention_with_logsumexp(
        queries, *prompt_cache, None, prompt_cache[0].dtype.name
    )
    prompt_fraction = jax.nn.sigmoid(prompt_logsumexp - caption_logsumexp)
    output = prompt_fraction * prompt_output + (1 - prompt_fraction) * caption_output
    return output, (cache_layer, (prompt_fraction * prompt_weights).mean(axis=1))


@functools.lru_cache(1)
def load_base_weights(repository: Repository, precision: str) -> Weights:
    """Returns the language model's weights: matrices in `precision`, and vectors in float32."""
    tensors = repository.read_tensors(TEXT_PREFIX)
    tensors |= {f"lm_head.{name}": x for name, x in repository.read_tensors("lm_head.").items()}
    if llama.EMBEDDING_WEIGHT not in tensors:
        raise InputError(
            f"The weights of {repository.name} have no {TEXT_PREFIX}{llama.EMBEDDING_WEIGHT}."
        )
    dtypes = {name: precision if tensor.ndim > 1 else "float32" for name, tensor in tensors.items()}
    # `pop` frees each host copy as soon as it is converted.
    return {name: jnp.asarray(tensors.pop(name)).astype(dtype) for name, dtype in dtypes.items()}
