"""Summary statistics of an error analysis, and their text. Intervals are 95%, over images."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from captioner.metrics.bootstrap import is_negligible
from captioner.storage.cells import Row


def summarize_verdicts(rows: Sequence[Row]) -> Row:
    """Returns an entry of `summary.json`, from the rows of one checkpoint and width."""
    counts = Counter(row["verdict"] for row in rows)
    error_count = counts["search"] + counts["model"]
    unreachable_reasons = Counter(row["reason"] for row in rows if row["verdict"] == "unreachable")
    summary: Row = {
        "images": len(rows),
        "cider": float(np.mean([row["cider"] for row in rows])),
        "correct": counts["correct"],
        "unreachable": dict(unreachable_reasons),
        "search": _estimate_percentage(counts["search"], error_count),
        "model": _estimate_percentage(counts["model"], error_count),
    }
    if "exact" in rows[0]:
        search_error_count = sum(row["search_error"] for row in rows)
        summary |= {
            "true_search_errors": _estimate_percentage(search_error_count, len(rows)),
            "certified": sum(row["certified"] for row in rows),
            "undecided": sum(not row["certified"] and not row["search_error"] for row in rows),
            "cider_change": _estimate_mean([row["exact_cider"] - row["cider"] for row in rows]),
        }
    return summary | {"recommendation": _get_recommendation(summary)}


def format_error_summary(summary: Row) -> str:
    """Returns the text that `captioner eval errors` prints for one checkpoint and width."""

    def format_percentage(key: str) -> str:
        return "{count:5,}  {value:5.1f}% ({low:.1f} to {high:.1f})".format(**summary[key])

    unreachable = summary["unreachable"]
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in unreachable.items())
    lines = [
        "{checkpoint}, beam {beam_size}, alpha {alpha:g}: "
        "CIDEr {cider:.1f} on {images:,} images".format(**summary),
        f"  correct               {summary['correct']:5,}",
        f"  unreachable           {sum(unreachable.values()):5,}  {reasons}".rstrip(),
        f"  search errors         {format_percentage('search')}",
        f"  model errors          {format_percentage('model')}",
    ]
    if "cider_change" in summary:
        gain = "{value:+.1f} ({low:+.1f} to {high:+.1f})".format(**summary["cider_change"])
        lines += [
            f"  true search errors    {format_percentage('true_search_errors')} of all images",
            f"  undecided in budget   {summary['undecided']:5,}",
            f"  CIDEr gain if fixed   {gain}",
        ]
    return "\n".join([*lines, f"  {summary['recommendation']}", ""])


def _estimate_mean(values: Sequence[float]) -> Row:
    """Returns the mean with its Student's t interval."""
    from scipy import stats  # takes a second to import, and the report's gallery does not need it

    mean = float(np.mean(values))
    margin = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
    return {"value": mean, "low": mean - margin, "high": mean + margin}


def _estimate_percentage(count: int, total: int) -> Row:
    """Returns the percentage with its Wilson interval, which is 0 to 100 if `total` is 0."""
    from scipy import stats

    low, high = stats.binomtest(count, total).proportion_ci(method="wilson") if total else (0, 1)
    percentage = 100 * count / max(total, 1)
    return {"count": count, "value": percentage, "low": 100.0 * low, "high": 100.0 * high}


def _get_recommendation(summary: Row) -> str:
    # Exact search measures the gain that the reference test only suggests.
    if gain := summary.get("cider_change"):
        excludes_zero = gain["low"] > 0 or gain["high"] < 0
        if not excludes_zero or is_negligible("cider", 0, gain["value"]):
            return "Improve the model: exact search does not change CIDEr significantly."
        if gain["value"] > 0:
            return "Increase the beam width: exact search raises CIDEr."
        return "Improve the model or the length penalty: exact search lowers CIDEr."
    if summary["search"]["low"] > 50:
        return "Increase the beam width: in most errors, a reference outscores the output."
    if summary["model"]["low"] > 50:
        return (
            "Improve the model: in most errors, the output outscores every reference. "
            "A wider beam may still help; --exact measures that."
        )
    return "Neither search errors nor model errors are a significant majority. Use more images."
