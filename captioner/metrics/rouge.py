"""ROUGE-L (Lin, 2004), with the conventions of pycocoevalcap."""

from collections.abc import Sequence

BETA = 1.2


def compute_rouge_l(candidate: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Returns the F-score of LCS precision and recall, each maximised over `references`."""
    position_masks: dict[str, int] = {}
    for position, word in enumerate(candidate):
        position_masks[word] = position_masks.get(word, 0) | 1 << position
    all_positions = (1 << len(candidate)) - 1

    precision = recall = 0.0
    for reference in references:
        # Bit-parallel longest common subsequence (Hyyrö, 2004): `row` is one row of the DP table.
        row = all_positions
        for word in reference:
            matches = row & position_masks.get(word, 0)
            row = (row + matches) | (row - matches)
        if lcs_length := len(candidate) - (row & all_positions).bit_count():
            precision = max(precision, lcs_length / len(candidate))
            recall = max(recall, lcs_length / len(reference))
    if not precision:
        return 0.0
    return (1 + BETA**2) * precision * recall / (recall + BETA**2 * precision)
