"""Exact search, one image at a time, for the captions that a narrow beam could not certify."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

import decoding
from captioner.evaluation.decoder import Decoder
from captioner.io.console import track_progress
from captioner.models.interface import LazyFeatures
from captioner.runtime import sharding
from captioner.runtime.compiler import get_compiler_options
from decoding import Hypotheses
from decoding.types import DEFAULT_LAYOUT, State


def certify_hypotheses(
    decoder: Decoder, features: LazyFeatures, hypotheses: Hypotheses, alpha: float
) -> Hypotheses:
    """Certifies or improves each uncertified caption in `hypotheses`, within `decoder.budget`."""
    model = decoder.model

    def certify_image(index: int) -> Hypotheses:
        incumbent = jax.tree.map(lambda leaf: leaf[index, None], hypotheses)
        if incumbent.certified.item():
            return incumbent
        image_features = sharding.replicate_tree(features[index : index + 1])
        step, tile, reorder = (
            Partial(function, decoder, image_features)
            for function in (_decode_step, _tile_state, _reorder_state)
        )
        return decoding.prove(
            step,
            image_features,
            incumbent,
            budget=decoder.budget,
            max_length=model.max_length,
            bos=model.tokenizer.bos,
            eos=model.tokenizer.eos,
            length_penalty=decoder.get_length_penalty(alpha),
            state_penalty=Partial(_compute_state_penalty, decoder),
            constraint=decoder.constraint,
            layout=decoding.Layout(tile, reorder),
            compiler_options=get_compiler_options(model.precision),
        )

    with ThreadPoolExecutor(sharding.get_worker_count()) as pool:
        pending_results = pool.map(certify_image, range(len(features)))
        results = list(
            track_progress(pending_results, "Exact search", "image", total=len(features))
        )
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *results)


# A search space holds closures, which would recompile for each image. These functions rebuild it
# inside the jitted step instead, where XLA eliminates the unused parts of the image's encoding.


def _decode_step(decoder: Decoder, features: Any, *arguments: Any) -> tuple[jax.Array, State]:
    return decoder.build_search_space(features)["step"](*arguments)


def _tile_state(decoder: Decoder, features: Any, _: Any, width: int) -> State:
    space = decoder.build_search_space(features)
    return space.get("layout", DEFAULT_LAYOUT).tile(space["state"], width)


def _reorder_state(decoder: Decoder, features: Any, *arguments: Any) -> State:
    return decoder.build_search_space(features).get("layout", DEFAULT_LAYOUT).reorder(*arguments)


def _compute_state_penalty(decoder: Decoder, state: State) -> jax.Array | float:
    return decoder.state_penalty(state) if decoder.state_penalty else 0.0
