"""Charts as data, and their rendering with matplotlib.

A chart's panels have equal size, and each has its own axis labels and legend. So one rendering
serves as a paper's figure, and is cropped into the images that the HTML page reflows.
"""

import io
import itertools
import math
import textwrap
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from captioner.report.estimates import Estimate

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a data set's name can contain dollar signs
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.titley": 1,
    "axes.grid": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.labelspacing": 0.25,
    "legend.columnspacing": 1,
    "legend.handletextpad": 0.5,
    "pdf.fonttype": 42,
}
# Okabe and Ito's palette, with markers that distinguish the lines in grayscale too.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^DvPX*"
_DPI = 200
# Sizes in pixels. The legend is below the plot, so that it covers no data.
_PANEL_WIDTH, _PLOT_HEIGHT, _LEGEND_LINE_HEIGHT = 720, 540, 30
_AXES_LEFT, _AXES_TOP, _AXES_WIDTH, _AXES_HEIGHT = 137, 76, 554, 378
# Sizes in characters.
_TITLE_WIDTH, _LEGEND_WIDTH, _LEGEND_HANDLE_WIDTH = 42, 50, 6


class Line(NamedTuple):
    label: str
    style_index: int
    """Lines with the same index share a color and a marker."""
    x: Sequence[float]
    y: Sequence[float | Estimate | None]
    """Estimates are drawn with a confidence band."""
    line_style: str = "-"
    is_faint: bool = False
    has_markers: bool = True
    highlighted_x: float | None = None


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    has_log_x: bool = False
    """A logarithmic axis has a tick at each point."""


class Chart(NamedTuple):
    name: str
    """The stem of its file names."""
    caption: str
    panels: Sequence[Panel]


class RenderedChart(NamedTuple):
    """A rendered chart."""

    png: bytes
    pdf: bytes
    panel_pngs: list[bytes]
    panel_height: int = _PLOT_HEIGHT


@matplotlib.rc_context(_STYLE)
def render_chart(chart: Chart) -> RenderedChart:
    """Renders the chart as one PNG and one PDF, and each panel as a PNG."""
    figure, boxes = build_figure(chart)
    canvas, pdf = FigureCanvasAgg(figure), io.BytesIO()
    canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    panel_pngs = [_encode_png(image.crop(box)) for box in boxes]
    return RenderedChart(_encode_png(image), pdf.getvalue(), panel_pngs, panel_height=boxes[0][3])


@matplotlib.rc_context(_STYLE)
def build_figure(chart: Chart) -> tuple[Figure, list[tuple[int, int, int, int]]]:
    """Returns the figure, and each panel's left, top, right and bottom edges in pixels."""
    panels = [panel._replace(lines=merge_equal_lines(panel.lines)) for panel in chart.panels]
    legend_line_count = max(_lay_out_legend(panel)[2] for panel in panels)
    panel_height = _PLOT_HEIGHT + legend_line_count * _LEGEND_LINE_HEIGHT
    column_count = min(len(panels), 2 if len(panels) == 4 else 3)
    row_count = math.ceil(len(panels) / column_count)
    width, height = column_count * _PANEL_WIDTH, row_count * panel_height
    figure = Figure(figsize=(width / _DPI, height / _DPI), dpi=_DPI)
    boxes = []
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        left, top = column * _PANEL_WIDTH, row * panel_height
        boxes.append((left, top, left + _PANEL_WIDTH, top + panel_height))
        axes_corner = (left + _AXES_LEFT) / width, 1 - (top + _AXES_TOP + _AXES_HEIGHT) / height
        axes = figure.add_axes((*axes_corner, _AXES_WIDTH / width, _AXES_HEIGHT / height))
        _draw_panel(axes, panel)
    return figure, boxes


def merge_equal_lines(lines: Sequence[Line]) -> list[Line]:
    """Replaces labelled lines that have equal points by one line with all their labels."""
    merged: list[Line] = []
    for line in lines:
        for index, earlier in enumerate(merged):
            has_equal_points = (list(earlier.x), list(earlier.y)) == (list(line.x), list(line.y))
            if has_equal_points and line.label and earlier.label:
                merged[index] = earlier._replace(
                    label=f"{earlier.label} and {line.label}",
                    highlighted_x=earlier.highlighted_x or line.highlighted_x,
                )
                break
        else:
            merged.append(line)
    return merged


def _draw_panel(axes: Axes, panel: Panel) -> None:
    handles = []
    for line in panel.lines:
        handle = _draw_line(axes, line)
        if line.label:
            handles.append(handle)
    if panel.has_log_x:
        ticks = sorted({x for line in panel.lines for x in line.x})
        axes.set_xscale("log")
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    # Automatic label positions would measure every tick's text at each rendering.
    axes.xaxis.set_label_coords(0.5, -0.135)
    axes.yaxis.set_label_coords(-0.17, 0.5)
    axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    title = textwrap.fill(panel.title, _TITLE_WIDTH, max_lines=2)
    axes.set(title=title, xlabel=panel.x_label, ylabel=panel.y_label)
    if handles:
        labels, column_count, _ = _lay_out_legend(panel)
        anchor_x = (_PANEL_WIDTH / 2 - _AXES_LEFT) / _AXES_WIDTH
        anchor_y = 1 - (_PLOT_HEIGHT - _AXES_TOP) / _AXES_HEIGHT
        axes.legend(
            handles,
            labels,
            ncols=column_count,
            loc="upper center",
            bbox_to_anchor=(anchor_x, anchor_y),
            borderaxespad=0,
            borderpad=0,
        )


def _draw_line(axes: Axes, line: Line) -> Any:
    """Markers are hollow and differ in shape, so nearly equal lines all stay visible."""
    color = _COLORS[line.style_index % len(_COLORS)]
    y = np.array([y[:3] if isinstance(y, Estimate) else y for y in line.y], float)
    if y.ndim == 2:
        y, low, high = y.T
        axes.axhline(0, color="grey", linewidth=0.6)
        axes.fill_between(line.x, low, high, color=color, alpha=0.18, linewidth=0)
    style: dict[str, Any] = {"linewidth": 1.1}
    if line.is_faint:
        style = {"alpha": 0.35, "linewidth": 0.7}
    elif line.has_markers:
        marker = _MARKERS[line.style_index % len(_MARKERS)]
        style |= {"marker": marker, "markersize": 5, "markerfacecolor": "none"}
    if line.highlighted_x is not None:
        highlighted_y = y[list(line.x).index(line.highlighted_x)]
        axes.scatter([line.highlighted_x], [highlighted_y], 130, facecolors="none", edgecolors="k")
    (handle,) = axes.plot(line.x, y, color=color, linestyle=line.line_style, **style)
    return handle


def _lay_out_legend(panel: Panel) -> tuple[list[str], int, int]:
    """Returns the wrapped labels, the number of columns, and the height in lines of text."""
    max_length = _LEGEND_WIDTH - _LEGEND_HANDLE_WIDTH
    wrapped = [textwrap.wrap(line.label, max_length) for line in panel.lines if line.label]
    if not wrapped:
        return [], 0, 0
    longest = max(map(len, itertools.chain(*wrapped)))
    column_count = min(len(wrapped), _LEGEND_WIDTH // (longest + _LEGEND_HANDLE_WIDTH))
    # matplotlib fills the columns in this order.
    columns = np.array_split(list(map(len, wrapped)), column_count)
    return list(map("\n".join, wrapped)), column_count, int(max(map(sum, columns)))


def _encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", dpi=(_DPI, _DPI), compress_type=zlib.Z_RLE)  # twice as fast
    return buffer.getvalue()
