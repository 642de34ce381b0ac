"""An example metric plugin, usable for scoring, checkpoint selection and rewards.

captioner eval score --results=results.json --references=annotations.json \
    --metrics=examples/metric.py:brevity --slack=2
"""


def brevity(caption: str, references: list[str], *, slack: int = 0) -> float:
    """1 for a caption at most `slack` words longer than its shortest reference, and less beyond."""
    allowed = min(len(reference.split()) for reference in references) + slack
    return min(1, allowed / max(1, len(caption.split())))
