"""Toy language models as `{prefix: {token: probability}}`, and reference searches in plain Python.

Tokens are letters, and "E" is EOS. A prefix that is not listed emits EOS with probability 1.
"""

import itertools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax.tree_util import Partial

LETTERS = "Eabcdefghijklmnopqrstuvwxyz"
MAX_NODE_COUNT = 128
SEEDS = st.integers(0, 10**6)

GREEDY_SUBOPTIMAL = {
    "": {"a": 0.6, "b": 0.4},
    "a": {"c": 0.55, "E": 0.45},
    "ac": {"x": 0.5, "y": 0.3, "E": 0.2},
    "b": {"d": 0.6, "e": 0.4},
}
"""Greedy search returns "acxE", but the mode is "aE"."""
EMPTY_MODE = {"": {"E": 0.52, "a": 0.48}, "a": {"b": 1}, "ab": {"c": 1}, "abc": {"d": 1}}
"""The mode is the empty sequence, but a length penalty prefers "abcdE"."""
NON_MONOTONIC = {
    "": {"a": 0.4, "b": 0.35, "c": 0.25},
    "a": {"p": 0.3, "q": 0.25, "r": 0.23, "s": 0.22},
    "b": {"x": 0.52, "y": 0.48},
    "c": {"u": 0.4, "v": 0.35, "w": 0.25},
    "bx": {"i": 0.4, "j": 0.35, "k": 0.25},
    "by": {"i": 0.4, "j": 0.35, "k": 0.25},
}
"""Widths 1 and 3 find the mode, "apE", but width 2 does not."""
NON_TERMINATING = {"a" * length: {"a": 1} for length in range(10)}


def list_prefixes(letters, max_length):
    return [
        "".join(prefix)
        for length in range(max_length)
        for prefix in itertools.product(letters, repeat=length)
    ]


def normalize_weights(weights):
    total = sum(weights.values())
    return {token: weight / total for token, weight in weights.items()}


def make_random_toy(seed, max_length):
    """Gives every prefix a random distribution, in which some tokens may have probability 0."""
    rng, toy = random.Random(seed), {}
    for prefix in list_prefixes("abc", max_length):
        tokens = rng.sample("Eabc", rng.randint(2, 4))
        # Normalised exponential variates follow a uniform Dirichlet distribution.
        toy[prefix] = normalize_weights({token: rng.expovariate(1) for token in tokens})
    return toy


def add_ties(toy):
    """Rounds the probabilities, so that many are equal."""
    return {
        prefix: normalize_weights({token: round(2 * prob) + 1 for token, prob in probs.items()})
        for prefix, probs in toy.items()
    }


def make_space(*toys):
    """Returns the search arguments for a batch of toys. The state is a node of the prefix tree."""
    logits = np.full((len(toys), MAX_NODE_COUNT, len(LETTERS)), -np.inf, np.float32)
    children = np.zeros(logits.shape, np.int32)
    logits[:, 0, 0] = 0  # node 0 represents every unlisted prefix
    for row, toy in enumerate(toys):
        nodes = {prefix: node for node, prefix in enumerate(toy, 1)}
        for prefix, node in nodes.items():
            for letter, probability in toy[prefix].items():
                # The offset checks that a search normalises the logits.
                logits[row, node, LETTERS.index(letter)] = math.log(probability) + node % 3
                children[row, node, LETTERS.index(letter)] = nodes.get(prefix + letter, 0)
    root_nodes = np.full(len(toys), list(toys[0]).index("") + 1, np.int32)
    logits, children, root_nodes = jax.device_put((logits, children, root_nodes))
    return {"step": Partial(_step_toy, logits, children), "state": root_nodes, "bos": 0, "eos": 0}


def _step_toy(logits, children, nodes, tokens, position):
    rows = jnp.arange(len(nodes))[:, None]
    nodes = jnp.where(position == 0, nodes, children[rows, nodes, tokens])
    return logits[rows, nodes], nodes


def encode_texts(texts):
    """Returns the tokens and lengths of `texts`, as a batch of one input."""
    tokens = [[LETTERS.index(letter) for letter in text.ljust(8, "E")] for text in texts]
    return np.array([tokens]), np.array([list(map(len, texts))])


def decode_texts(hypotheses, row=0):
    """Returns the non-empty hypotheses of input `row` as strings."""
    tokens, lengths = np.asarray(hypotheses.tokens)[row], np.asarray(hypotheses.lengths)[row]
    return [
        "".join(LETTERS[token] for token in sequence[:length])
        for sequence, length in zip(tokens.tolist(), lengths.tolist(), strict=True)
        if length
    ]


def extend_prefixes(toy, prefixes):
    """Returns all one-token extensions of `prefixes`. Both are lists of `(text, log_prob)`."""
    return [
        (text + token, log_prob + math.log(probability))
        for text, log_prob in prefixes
        for token, probability in toy.get(text, {"E": 1}).items()
    ]


def sort_by_log_prob(sequences):
    return sorted(sequences, key=lambda sequence: -sequence[1])


def split_finished(sequences):
    finished = [(text, log_prob) for text, log_prob in sequences if text.endswith("E")]
    live = [(text, log_prob) for text, log_prob in sequences if not text.endswith("E")]
    return finished, live


def enumerate_sequences(toy, max_length, text="", log_prob=0.0):
    """Returns `(text, log_prob)` for every sequence that `toy` can generate."""
    if text.endswith("E") or len(text) == max_length:
        return [(text, log_prob)]
    return [
        sequence
        for extension in extend_prefixes(toy, [(text, log_prob)])
        for sequence in enumerate_sequences(toy, max_length, *extension)
    ]


def run_reference_beam(toy, width, max_length, is_allowed=lambda text: True):
    """Returns the finished and the truncated hypotheses of a beam without early stopping."""
    live, finished = [("", 0.0)], []
    for _ in range(max_length):
        candidates = [pair for pair in extend_prefixes(toy, live) if is_allowed(pair[0])]
        newly_finished, live = split_finished(sort_by_log_prob(candidates)[:width])
        finished += newly_finished
    return finished + live


def compute_gnmt_score(text, log_prob, alpha):
    return log_prob / ((5 + len(text)) / 6) ** alpha


def rank_sequences(sequences, alpha=0.0, compute_score=None):
    """Returns `(text, log_prob, score)` by descending score, with finished sequences first."""
    compute_score = compute_score or (lambda *sequence: compute_gnmt_score(*sequence, alpha))
    scored = [(text, log_prob, compute_score(text, log_prob)) for text, log_prob in sequences]
    return sorted(scored, key=lambda entry: (not entry[0].endswith("E"), -entry[2]))


def assert_hypotheses_equal(actual, expected, row=0):
    """`expected` lists `(text, log_prob, score)`. Any further slots must be empty."""
    actual = jax.device_get(actual)
    texts, log_probs, scores = zip(*expected, strict=True) if expected else ((), (), ())
    assert decode_texts(actual, row) == list(texts)
    padding = [-np.inf] * (actual.scores.shape[1] - len(texts))
    np.testing.assert_allclose(actual.log_probs[row], [*log_probs, *padding], atol=1e-5)
    np.testing.assert_allclose(actual.scores[row], [*scores, *padding], atol=1e-5)
    expected_finished = [text.endswith("E") for text in texts] + [False] * len(padding)
    assert actual.finished[row].tolist() == expected_finished
