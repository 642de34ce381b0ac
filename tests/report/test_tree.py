import numpy as np
import pytest

import decoding
from captioner.models.vocabulary import Vocabulary
from captioner.report.tree import build_beam_tree

VOCABULARY = Vocabulary(("<eos>", "<unk>", "a", "b", "c"))
# A beam of 2 keeps "a" and "b", then "a <eos>" and "a b", then "a b c", and stops.
TRELLIS = decoding.Trellis(
    tokens=np.array([[2, 3], [0, 3], [4, 0], [0, 0]]),
    parents=np.array([[0, 0], [0, 0], [1, 0], [0, 0]]),
    log_probs=np.array([[-1, -2], [-2, -3], [-4, -np.inf], [-np.inf, -np.inf]]),
    costs=np.zeros((4, 2)),
)


@pytest.mark.parametrize(
    ("reference", "expected_path", "expected_node_count"),
    [
        ("a", [("a", "kept"), ("<eos>", "kept")], 4),
        ("a c", [("a", "kept"), ("c", "pruned")], 5),
        ("c", [("c", "pruned")], 5),
        ("a zebra", [("a", "kept"), ("zebra", "unknown")], 5),
        ("a b c", [("a", "kept"), ("b", "kept"), ("c", "kept"), ("<eos>", "stopped")], 6),
    ],
)
def test_the_tree_shows_why_the_reference_left_the_beam(
    reference, expected_path, expected_node_count
):
    nodes = build_beam_tree(TRELLIS, VOCABULARY, VOCABULARY.encode("a"), reference)
    assert [node.token for node in nodes if node.is_output] == ["a", "<eos>"]
    assert [(node.token, node.status) for node in nodes if node.is_reference] == expected_path
    assert len(nodes) == expected_node_count


def test_an_unfinished_output_has_no_eos():
    trellis = decoding.Trellis(*(array[:3] for array in TRELLIS))
    nodes = build_beam_tree(trellis, VOCABULARY, [2, 3, 4], "a b c a")
    assert [node.token for node in nodes if node.is_output] == ["a", "b", "c"]
    assert (nodes[-1].token, nodes[-1].status) == ("a", "stopped")
