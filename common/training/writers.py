"""CLU metric writers: the log, TensorBoard and metrics.jsonl."""

import concurrent.futures
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from common.log import log
from common.storage.files import is_remote, write_atomically
from common.storage.jsonl import append_line, encoded, read_lines
from common.training.light_imports import metric_writers, tensorboardX

LINES_EVERY, EVENTS_EVERY = 10, 300  # seconds between uploads to a bucket


class _Writer(metric_writers.MetricWriter):
    """Ignores the kinds of summary that a subclass does not take."""

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    write_summaries = write_images = write_videos = write_audios = write_texts = _ignore
    write_histograms = write_pointcloud = write_hparams = flush = close = _ignore


class LogWriter(_Writer):
    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        log.info("[%d] %s", step, ", ".join(f"{name}={value:.4g}" for name, value in sorted(scalars.items())))


class TensorBoardWriter(_Writer):
    """A bucket cannot append, so there each flush sends a new file with only what is new."""

    def __init__(self, folder: epath.Path, start_step: int):
        self._folder, self._sent = folder, 0
        self._spool = tempfile.TemporaryDirectory() if is_remote(folder) else None
        self._events = self._open(purge_step=start_step + 1)

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            self._events.add_scalar(name, value, step)

    def write_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        for name, image in images.items():
            self._events.add_image(name, image, step, dataformats="HWC")

    def flush(self) -> None:
        if self._spool:
            try:
                self.close()
            finally:
                self._events = self._open()
        self._events.flush()

    def close(self) -> None:
        self._events.close()
        for file in sorted(epath.Path(self._spool.name).iterdir()) if self._spool else ():
            write_atomically(self._folder / file.name, file.read_bytes())
            file.unlink()

    def _open(self, **options: object) -> tensorboardX.SummaryWriter:
        self._sent += 1
        folder = self._spool.name if self._spool else str(self._folder)
        return tensorboardX.SummaryWriter(folder, filename_suffix=f".{self._sent:06d}", **options)


class JsonLinesWriter(_Writer):
    """Drops the lines after `start_step`, which the resumed run writes again. A bucket gets them at each flush."""

    def __init__(self, path: epath.Path, start_step: int):
        self._path, self._lines = path, [line for line in read_lines(path, step=int) if line["step"] <= start_step]
        self._rewrite()

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        again = self._lines and self._lines[-1]["step"] == step  # each step has one line
        self._lines.append({**(self._lines.pop() if again else {"step": step}), **scalars})
        if is_remote(self._path):
            return
        if again:
            self._rewrite()
        else:
            append_line(self._path, self._lines[-1])

    def flush(self) -> None:
        if is_remote(self._path):
            self._rewrite()

    close = flush

    def _rewrite(self) -> None:
        write_atomically(self._path, encoded(self._lines))


class Uploading(_Writer):
    """Flushes a writer on a thread now and then, so that training does not wait for a bucket."""

    def __init__(self, writer: metric_writers.MetricWriter, seconds: float):
        self._writer, self._seconds, self._due = writer, seconds, 0.0
        self._thread = concurrent.futures.ThreadPoolExecutor(1)

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        self._later(self._writer.write_scalars, step, scalars)

    def write_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        self._later(self._writer.write_images, step, images)

    def flush(self) -> None:
        self._thread.submit(self._attempt, self._writer.flush).result()

    def close(self) -> None:
        self._thread.submit(self._writer.close).result()
        self._thread.shutdown()

    def _later(self, write: Callable[..., None], *arguments: object) -> None:
        self._thread.submit(self._attempt, write, *arguments)
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._seconds
            self._thread.submit(self._attempt, self._writer.flush)

    def _attempt(self, call: Callable[..., None], *arguments: object) -> None:
        try:
            call(*arguments)
        except Exception as error:  # gcsfs has kinds of its own, and none is worth a run
            log.warning("The metrics were not uploaded, and wait for the next time: %s", error)


def open_writer(workdir: epath.Path, start_step: int) -> metric_writers.MetricWriter:
    """Only the first host writes."""
    if jax.process_index():
        return metric_writers.MultiWriter([])
    lines: metric_writers.MetricWriter = JsonLinesWriter(workdir / "metrics.jsonl", start_step)
    events: metric_writers.MetricWriter = TensorBoardWriter(workdir / "tensorboard", start_step)
    if is_remote(workdir):
        lines, events = Uploading(lines, LINES_EVERY), Uploading(events, EVENTS_EVERY)
    return metric_writers.MultiWriter([LogWriter(), lines, events])
