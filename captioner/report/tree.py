"""One image's beam search as a tree, with the paths of its output and of a reference."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

import decoding
from captioner.models.interface import Tokenizer


class TreeNode(NamedTuple):
    token: str
    position: int
    slot: int
    parent_slot: int
    log_prob: float | None
    """Of the prefix. None unless `status` is "kept"."""
    is_output: bool
    is_reference: bool
    status: Literal["kept", "pruned", "unknown", "stopped"] = "kept"
    """The reference's first token outside the beam was pruned, is not in the vocabulary, or comes
    after the search's last step."""


def build_beam_tree(
    trellis: decoding.Trellis, tokenizer: Tokenizer, output_tokens: Sequence[int], reference: str
) -> list[TreeNode]:
    """Returns the hypotheses of each step, up to the end of both paths.

    `trellis` has no batch axis, and is that of the search that generated `output_tokens`.
    """
    tokens, parents, log_probs, _ = map(np.asarray, trellis)
    is_kept = log_probs > -np.inf

    def trace_path(token_ids: Sequence[int]) -> list[int]:
        """Returns the slot of each prefix of `token_ids`, while the beam contains it."""
        slots = [0]
        for position, token in enumerate(token_ids[: len(tokens)]):
            matches = (tokens[position] == token) & (parents[position] == slots[-1])
            matches &= is_kept[position]
            if not matches.any():
                break
            slots.append(int(matches.argmax()))
        return slots[1:]

    reference_tokens = tokenizer.encode(reference)
    output_path, reference_path = trace_path(output_tokens), trace_path(reference_tokens)
    exit_position = len(reference_path)
    leaves_beam = exit_position < len(reference_tokens)
    depth = max(len(output_path), exit_position + leaves_beam)
    nodes = [
        TreeNode(
            tokenizer.format_token(int(tokens[position, slot])),
            position,
            slot,
            int(parents[position, slot]),
            float(log_probs[position, slot]),
            is_output=output_path[position : position + 1] == [slot],
            is_reference=reference_path[position : position + 1] == [slot],
        )
        for position, slot in np.argwhere(is_kept[:depth]).tolist()
    ]
    if leaves_beam:
        status = "pruned"
        if not is_kept[exit_position:].any():
            status = "stopped"
        elif reference_tokens[exit_position] in tokenizer.barred:
            status = "unknown"
        full_tokenizer = tokenizer.extend_vocabulary([reference])
        token = full_tokenizer.format_token(full_tokenizer.encode(reference)[exit_position])
        parent_slot = reference_path[-1] if reference_path else 0
        extra_slot = tokens.shape[1]
        nodes.append(
            TreeNode(token, exit_position, extra_slot, parent_slot, None, False, True, status)
        )
    return nodes
