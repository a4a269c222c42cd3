from unittest import mock

import pytest
from matplotlib.figure import Figure
from PIL import Image

from common.reporting.plots import line_plot


@pytest.fixture
def plot(tmp_path):
    def draw(series, **options):
        with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as save:
            line_plot(tmp_path / "plot.png", series, x_label=r"$\x$", y_label="y", **options)
        with Image.open(tmp_path / "plot.png") as image:
            assert image.format == "PNG"
        return save.call_args.args[0]

    return draw


def test_twelve_series_are_told_apart_under_their_own_labels(plot):
    series = {rf"_run $\frac{index}$": ([1, 2, 4], [9, 5, index + 1]) for index in range(12)}
    figure = plot(series, log_x=True, log_y=True)
    (axes,), (legend,) = figure.axes, figure.legends
    assert [text.get_text() for text in legend.get_texts()] == list(series)
    assert len({(line.get_color(), line.get_linestyle()) for line in axes.lines}) == 12
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    assert [label.get_text() for label in axes.get_xticklabels()] == ["1", "2", "4"]


def test_a_log_axis_hides_no_point(plot):
    figure = plot({"kid": ([1, 2, 3], [0.1, -0.01, float("nan")]), "empty": ([], [])}, log_y=True)
    assert figure.axes[0].get_yscale() == "linear"
