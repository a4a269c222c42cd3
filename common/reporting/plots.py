"""Line plots as PNG files, with no global matplotlib state."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath

from common.reporting.tables import printable

Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]

FEW_POINTS = 12  # so few get markers, and a tick each


def line_plot(
    path: epath.PathLike, series: Series, *, x_label: str, y_label: str, log_x: bool = False, log_y: bool = False
) -> None:
    """One line for each label → (xs, ys). An axis stays linear if a logarithmic one would hide a point."""
    from matplotlib import ticker
    from matplotlib.figure import Figure

    labels = [textwrap.fill(printable(str(label)), 44) for label in series]
    legend_lines = sum(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(9, max(4.5, 0.22 * legend_lines)), dpi=130, layout="constrained")
    axes = figure.add_subplot()
    for index, (xs, ys) in enumerate(series.values()):
        marker = "osD^vPX"[index % 7] if len(xs) <= FEW_POINTS else ""
        style = ("-", "--", ":", "-.")[index // 10 % 4]
        axes.plot(xs, ys, color=f"C{index % 10}", linestyle=style, marker=marker, markersize=4.5, linewidth=1.5)
    all_xs, all_ys = (np.array([v for line in series.values() for v in line[axis]], float) for axis in (0, 1))
    for axis, set_scale, values, log in (
        (axes.xaxis, axes.set_xscale, all_xs, log_x),
        (axes.yaxis, axes.set_yscale, all_ys, log_y),
    ):
        values = values[np.isfinite(values)]
        if log and values.size and values.min() > 0:
            set_scale("log")
            ratio = values.max() / values.min()
            locator = ticker.LogLocator(subs=(1, 2, 5) if ratio < 1000 else (1,))
            axis.set_major_locator(locator if ratio > 5 else ticker.AutoLocator())
            axis.set_major_formatter("{x:g}")
            axis.set_minor_locator(ticker.NullLocator())
    if len(ticks := np.unique(all_xs[np.isfinite(all_xs)])) <= FEW_POINTS:
        axes.set_xticks(ticks)
    axes.set_xlabel(printable(x_label), parse_math=False)
    axes.set_ylabel(printable(y_label), parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if series:  # labels are set afterwards, because matplotlib drops those that start with an underscore
        legend = figure.legend(axes.lines, ["-"] * len(labels), loc="outside right upper", frameon=False, fontsize=9)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False)
    with epath.Path(path).open("wb") as file:
        figure.savefig(file, format="png")
