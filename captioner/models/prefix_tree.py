"""An image's captions as a prefix tree, so that a shared prefix takes one forward pass.

The tree is packed into a row in depth-first order, so token positions alone encode its structure:
a node's parent is the most recent node whose position is one less.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from captioner.models.interface import Reading
from captioner.models.packing import PackedCaptions, pack_captions
from decoding.types import Prefixes, gather_beams

Lengths = Int[Array, "batch width"]


class PrefixTree(NamedTuple):
    row: PackedCaptions
    """The model's input. Its targets and segment ids are not meaningful."""
    nodes: Int[Array, "batch width length"]
    """For each token of each caption, the index in `row` of the node that predicts it."""


def count_tree_nodes(
    tokens: Prefixes, lengths: Lengths, share_prefixes: bool
) -> Int[Array, " batch"]:
    """Returns the number of nodes in each image's tree."""
    token_counts = lengths.sum(axis=-1)
    _, shared_lengths = _find_shared_prefixes(tokens, lengths, share_prefixes)
    return token_counts - shared_lengths.sum(axis=-1)


def build_prefix_tree(
    tokens: Prefixes, lengths: Lengths, packed_length: int, bos: int, share_prefixes: bool
) -> PrefixTree:
    """Builds each image's tree in a row of `packed_length`, which must fit all of its nodes.

    With `share_prefixes=False`, the captions are sorted and concatenated in full.
    """
    order, shared_lengths = _find_shared_prefixes(tokens, lengths, share_prefixes)
    tokens = gather_beams(tokens, order)
    suffix_lengths = gather_beams(lengths, order) - shared_lengths

    # Pack only each caption's unshared suffix, then offset its positions by the shared length.
    row = pack_captions(tokens, suffix_lengths, packed_length, bos)
    images = jnp.arange(len(tokens))[:, None]
    positions = jnp.where(
        row.token_mask, row.positions + shared_lengths[images, row.segment_ids], 0
    )
    inputs = jnp.where(positions > 0, tokens[images, row.segment_ids, positions - 1], bos)

    suffix_offsets = jnp.arange(tokens.shape[-1]) - shared_lengths[..., None]
    suffix_starts = (suffix_lengths.cumsum(axis=-1) - suffix_lengths)[..., None]
    is_in_suffix = (suffix_offsets >= 0) & (suffix_offsets < suffix_lengths[..., None])
    suffix_nodes = jnp.where(is_in_suffix, suffix_starts + suffix_offsets, 0)
    # A shared token uses the last node that an earlier caption added at the same position.
    sorted_nodes = jax.lax.cummax(suffix_nodes, axis=1)
    nodes = gather_beams(sorted_nodes, order.argsort())
    return PrefixTree(row._replace(inputs=inputs, positions=positions), nodes)


def _find_shared_prefixes(
    tokens: Prefixes, lengths: Lengths, share_prefixes: bool
) -> tuple[Int[Array, "batch width"], Lengths]:
    """Returns the captions' lexicographic order, with empty ones first, and the number of nodes
    that each sorted caption shares with its predecessor."""
    order = jnp.lexsort((*jnp.moveaxis(tokens, -1, 0)[::-1], lengths > 0))
    tokens, lengths = gather_beams(tokens, order), gather_beams(lengths, order)
    common_lengths = (tokens[:, 1:] == tokens[:, :-1]).cumprod(axis=-1).sum(axis=-1)
    # The extra node is BOS, which all captions share.
    shared_lengths = jnp.minimum(1 + common_lengths, jnp.minimum(lengths[:, 1:], lengths[:, :-1]))
    return order, share_prefixes * jnp.pad(shared_lengths, ((0, 0), (1, 0)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrefixTreeOutputs(Reading):
    """Teacher-forcing outputs of packed captions, gathered from those of their prefix tree.

    Reductions over the vocabulary are computed once per node, and then gathered.
    """

    tree_outputs: Reading
    node_indices: Int[Array, "batch length"]
    """The tree node that predicts each packed token."""

    @classmethod
    def from_tree(
        cls, tree_outputs: Reading, nodes: Prefixes, packed: PackedCaptions
    ) -> "PrefixTreeOutputs":
        images = jnp.arange(len(nodes))[:, None]
        node_indices = nodes[images, packed.segment_ids, packed.positions]
        return cls(
            packed=packed,
            width=nodes.shape[1],
            logits=gather_beams(tree_outputs.logits, node_indices),
            attention=gather_beams(tree_outputs.attention, node_indices),
            tree_outputs=tree_outputs,
            node_indices=node_indices,
        )

    @property
    def token_log_probs(self) -> Float[Array, "batch length"]:
        logits, images = self.tree_outputs.logits, jnp.arange(len(self.node_indices))[:, None]
        log_normalizers = gather_beams(jax.nn.logsumexp(logits, axis=-1), self.node_indices)
        return logits[images, self.node_indices, self.packed.targets] - log_normalizers

    @property
    def entropies(self) -> Float[Array, "batch length"]:
        return gather_beams(self.tree_outputs.entropies, self.node_indices)

    def compute_kl_divergences(
        self, reference: "PrefixTreeOutputs"
    ) -> Float[Array, "batch length"]:
        """Returns the next-token KL(self || reference). Both must come from the same tree."""
        log_probs = jax.nn.log_softmax(self.tree_outputs.logits)
        reference_log_probs = jax.nn.log_softmax(reference.tree_outputs.logits)
        node_divergences = (jnp.exp(log_probs) * (log_probs - reference_log_probs)).sum(axis=-1)
        return gather_beams(node_divergences, self.node_indices)
