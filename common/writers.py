"""CLU metric writers: the log, TensorBoard and metrics.jsonl."""

import sys
import types
from collections.abc import Mapping
from typing import Any

import jax
import tensorboardX
from etils import epath

from common.jsonl import append_line, read_lines, write_lines

# This is the one module through which CLU imports TensorFlow. `TensorBoardWriter` does its job.
_stand_in = types.ModuleType("clu.metric_writers.summary_writer")
_stand_in.SummaryWriter = None  # type: ignore[attr-defined]
sys.modules.setdefault(_stand_in.__name__, _stand_in)

from clu import metric_writers  # noqa: E402


class _Writer(metric_writers.MetricWriter):
    """Ignores the kinds of summary that a subclass does not take."""

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    write_summaries = write_images = write_videos = write_audios = write_texts = _ignore
    write_histograms = write_pointcloud = write_hparams = flush = close = _ignore


class LogWriter(_Writer):
    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        metric_writers.LoggingWriter().write_scalars(step, {name: f"{value:.4g}" for name, value in scalars.items()})


class TensorBoardWriter(_Writer):
    def __init__(self, folder: epath.Path, start_step: int):
        self._events = tensorboardX.SummaryWriter(str(folder), purge_step=start_step + 1)

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        for name, value in scalars.items():
            self._events.add_scalar(name, value, step)

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        for name, image in images.items():
            self._events.add_image(name, image, step, dataformats="HWC")

    def flush(self) -> None:
        self._events.flush()

    def close(self) -> None:
        self._events.close()


class JsonLinesWriter(_Writer):
    """Drops the lines after `start_step`, which the resumed run writes again."""

    def __init__(self, path: epath.Path, start_step: int):
        self._path, self._last_step = path, start_step
        write_lines(path, [line for line in read_lines(path) if line["step"] <= start_step])

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        if step == self._last_step:  # each step has one line
            *earlier, last = read_lines(self._path)
            write_lines(self._path, [*earlier, {**last, **scalars}])
        else:
            append_line(self._path, {"step": step, **scalars})
        self._last_step = step


def open_writer(workdir: epath.Path, start_step: int) -> metric_writers.MetricWriter:
    """Only the first host writes."""
    if jax.process_index():
        return metric_writers.MultiWriter([])
    lines = JsonLinesWriter(workdir / "metrics.jsonl", start_step)
    return metric_writers.MultiWriter([LogWriter(), TensorBoardWriter(workdir / "tensorboard", start_step), lines])
