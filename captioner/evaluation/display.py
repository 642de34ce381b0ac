"""Terminal tables and the plot of a sweep's results."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from captioner.io.files import report_write_errors
from captioner.storage.cells import Row


def print_sweep(rows: Sequence[Row]) -> None:
    """Prints a table for each checkpoint, with a row for each beam width."""
    # Wider than any terminal, so that Rich never truncates a number.
    console = Console(highlight=False, width=1000)
    alphas = _get_unique_values(rows, "alpha")
    extra_headers = _get_extra_headers(rows)
    for checkpoint in _get_unique_values(rows, "checkpoint"):
        checkpoint_rows = [row for row in rows if row["checkpoint"] == checkpoint]
        first_row = checkpoint_rows[0]
        title = f"{checkpoint}: {first_row['stage'].upper()} step {first_row['step']}"
        console.print(Text(f"{title}, {first_row['images']:,} {first_row['split']} images"))
        console.print(_build_table(checkpoint_rows, alphas, extra_headers))
        if signature := first_row.get("signature"):
            console.print(Text(signature, "dim"))
        for note in _format_search_notes(checkpoint_rows, alphas[-1]):
            console.print(note)


def _get_unique_values(rows: Sequence[Row], column: str) -> list:
    return list(dict.fromkeys(row[column] for row in rows))


def _get_extra_headers(rows: Sequence[Row]) -> dict[str, str]:
    """Returns the header of each column that is shown beside CIDEr, by column name."""
    with_interval = [
        key.removesuffix("_low") for row in rows for key in row if key.endswith("_low")
    ]
    return {
        "bleu4": "BLEU-4",
        **{column: column for column in with_interval if column != "cider"},
        "mean_length": "length",
        "mean_log_prob": "log-prob",
    }


def _build_table(rows: Sequence[Row], alphas: list[float], extra_headers: dict[str, str]) -> Table:
    """Returns one checkpoint's CIDEr at every alpha, and the extra columns at the last alpha."""
    headers = ["beam size", *(f"CIDEr\nalpha {alpha:g}" for alpha in alphas)]
    headers += [f"{header}\nalpha {alphas[-1]:g}" for header in extra_headers.values()]
    columns = [Column(Text(header), justify="right") for header in headers]
    table = Table(*columns, box=box.SIMPLE_HEAD)
    best_cider = max(row["cider"] for row in rows)
    for width in _get_unique_values(rows, "beam_size"):
        width_rows = [row for row in rows if row["beam_size"] == width]
        ciders = [row["cider"] for row in width_rows]
        table.add_row(
            str(width),
            *(Text(f"{cider:.1f}", "bold" if cider == best_cider else "") for cider in ciders),
            *(_format_number(width_rows[-1].get(column)) for column in extra_headers),
        )
    return table


def _format_search_notes(rows: Sequence[Row], last_alpha: float) -> Iterator[str]:
    """Yields exact search's certified counts, and pruning's savings at `last_alpha`."""
    for row in rows:
        prefix = f"At beam size {row['beam_size']} and alpha {row['alpha']:g},"
        saved_count = row["candidates_saved"]
        if row["strategy"] == "exact":
            yield f"{prefix} {row['certified']:,} captions are certified."
        elif saved_count and row["alpha"] == last_alpha:
            saved_fraction = saved_count / (saved_count + row["candidates"])
            yield f"{prefix} pruning saved {saved_fraction:.0%} of the candidates."


def _format_number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.2f}" if 0 < abs(value) < 1 else f"{value:.1f}"


@matplotlib.rc_context({"text.parse_math": False})  # a checkpoint path may contain dollar signs
def plot_sweep(rows: Sequence[Row], output_path: Path) -> None:
    """Plots CIDEr against beam width, with a panel per alpha and a line per checkpoint."""
    alphas = _get_unique_values(rows, "alpha")
    widths = _get_unique_values(rows, "beam_size")
    checkpoints = _get_unique_values(rows, "checkpoint")
    # Exact search has width `inf`, and is drawn to the right of the widest beam.
    exact_position = 3 * max((width for width in widths if width < math.inf), default=1)
    x_positions = [min(width, exact_position) for width in widths]

    figure_size = (2 + 3 * len(alphas), 3.6 + 0.2 * len(checkpoints))
    figure = Figure(figsize=figure_size, layout="constrained")
    panels = figure.subplots(1, len(alphas), sharey=True, squeeze=False)[0]
    for panel, alpha in zip(panels, alphas, strict=True):
        alpha_rows = [row for row in rows if row["alpha"] == alpha]
        for checkpoint in checkpoints:
            ciders = [row["cider"] for row in alpha_rows if row["checkpoint"] == checkpoint]
            panel.plot(x_positions, ciders, marker="o")
        panel.set(xscale="log", xlabel="beam width", title=f"α = {alpha:g}")
        panel.set_xticks(x_positions, [str(width).replace("inf", "exact") for width in widths])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(f"CIDEr on {rows[0]['images']:,} {rows[0]['split']} images")
    figure.legend(panels[0].lines, checkpoints, loc="outside lower center", frameon=False)
    with report_write_errors(output_path):
        figure.savefig(output_path, dpi=150)
