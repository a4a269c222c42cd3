"""A run's scores over its training."""

import json

from etils import epath

from common.evaluation.results import RECORD, TITLES, Result, headline, label
from common.reporting.plots import line_plot
from common.storage.jsonl import read_lines


def plot_quality(workdir: epath.Path, latest: list[Result]) -> None:
    """Redraws quality.png, and quality_lpips.png if there is LPIPS. Only scores made as the latest share its axes."""
    newest = json.loads(json.dumps(latest[0]["protocol"]))
    now, alike = newest.pop("checkpoint_step"), []
    for result in read_lines(workdir / RECORD, steps=int, protocol=dict):
        step = result["protocol"].pop("checkpoint_step", None)
        if result["protocol"].items() <= newest.items() and isinstance(step, int) and step <= now:
            alike.append((step, result))
    for file, name in ("quality.png", headline(latest)), ("quality_lpips.png", "lpips"):
        curves: dict[str, dict[int, float]] = {}
        for step, result in alike:
            if name and result.get(name) is not None:
                curves.setdefault(label(result), {})[step] = result[name]
        if name and curves:
            series = {key: (sorted(points), [points[x] for x in sorted(points)]) for key, points in curves.items()}
            title = TITLES[name] + (f" ({newest['features']})" if name == "frechet" else "")
            line_plot(workdir / file, series, x_label="Training steps", y_label=title, log_y=name == "frechet")
