import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from captioner.report.drawing import Chart, Line, Panel, build_figure
from captioner.report.estimates import Estimate


def test_equal_lines_are_drawn_once_with_both_labels():
    values = {"XE": [1, 2], "SCST": [3, 4], "POLISH": [3, 4]}
    lines = [Line(label, index, [1, 5], y) for index, (label, y) in enumerate(values.items())]
    (axes,) = build_figure(Chart("", "", [Panel("", "x", "y", lines)]))[0].axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["XE", "SCST and POLISH"]
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("label", "line_count"), [("XE", 10), ("REGULARISED", 6), ("run/" * 20, 3)]
)
def test_the_legend_is_inside_its_panel_and_covers_nothing(label, line_count):
    lines = [
        Line(f"{label}{index}", index, [1, 5], [Estimate(index, -9, 9)] * 2)
        for index in range(line_count)
    ]
    figure, ((_, _, right, _),) = build_figure(Chart("", "", [Panel("", "x", "y", lines)]))
    FigureCanvasAgg(figure).draw()
    legend = figure.axes[0].get_legend().get_window_extent()
    assert legend.x0 >= 0 and legend.x1 <= right
    assert legend.y0 >= 0 and legend.y1 <= figure.axes[0].xaxis.label.get_window_extent().y0
