import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from captioner.config import MODEL_KINDS
from captioner.models import prefix_tree
from captioner.models.packing import pack_captions
from tests.tiny import make_random_model

WIDTH, MAX_LENGTH = 5, 4
PACKED_LENGTH = WIDTH * MAX_LENGTH
CAPTIONS_BY_IMAGE = st.lists(
    st.lists(st.lists(st.integers(0, 2), max_size=MAX_LENGTH), min_size=WIDTH, max_size=WIDTH),
    min_size=2,
    max_size=2,
)

count_nodes = jax.jit(prefix_tree.count_tree_nodes, static_argnums=2)


def pad_captions(captions_by_image):
    """Returns the padded tokens and the lengths."""
    tokens = [
        [caption + [0] * (MAX_LENGTH - len(caption)) for caption in captions]
        for captions in captions_by_image
    ]
    lengths = [list(map(len, captions)) for captions in captions_by_image]
    return np.array(tokens), np.array(lengths)


@functools.cache
def make_model(kind):
    layers = 2 if kind == "transformer" else 1
    return make_random_model(kind=kind, layers=layers, encoder_layers=int(kind == "m2"), images=2)


@jax.jit
def compute_tree_and_packed_outputs(model, features, tokens, lengths):
    packed = pack_captions(tokens, lengths, PACKED_LENGTH, 0)
    row, nodes = prefix_tree.build_prefix_tree(
        tokens, lengths, PACKED_LENGTH, 0, model.supports_prefix_trees
    )
    tree_outputs = prefix_tree.PrefixTreeOutputs.from_tree(
        model.run_teacher_forcing(features, row, 1), nodes, packed
    )
    token_mask = packed.token_mask
    return [
        (outputs.log_probs, outputs.entropies * token_mask, outputs.logits * token_mask[..., None])
        for outputs in (tree_outputs, model.run_teacher_forcing(features, packed, WIDTH))
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODEL_KINDS)
@given(captions_by_image=CAPTIONS_BY_IMAGE)
def test_tree_outputs_equal_those_of_packed_captions(kind, captions_by_image):
    outputs = compute_tree_and_packed_outputs(*make_model(kind), *pad_captions(captions_by_image))
    for actual, expected in zip(*outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@given(captions_by_image=CAPTIONS_BY_IMAGE)
def test_tree_has_one_node_per_distinct_prefix(captions_by_image):
    def end_with_eos(caption):
        return caption and [*(1 + token for token in caption[1:]), 0]

    terminated = [list(map(end_with_eos, captions)) for captions in captions_by_image]
    expected = [
        len({tuple(caption[:length]) for caption in captions for length in range(len(caption))})
        for captions in terminated
    ]
    assert count_nodes(*pad_captions(terminated), True).tolist() == expected
