"""The training loop: resume, step, log, sample, evaluate, save."""

import contextlib
import dataclasses
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import grain
import jax
import numpy as np
from etils import epath
from tqdm import tqdm

from common.arrays import Params, Scalar
from common.data import Batch
from common.devices.hosts import barrier, on_all_hosts
from common.devices.parallel import put, require_fits
from common.errors import UserError
from common.log import log
from common.pipeline import load_all
from common.reporting import pictures
from common.sampling.model import Model
from common.sampling.sampler import Samplers
from common.storage import lock
from common.storage.files import write_atomically
from common.storage.workdir import has_checkpoint, write_run
from common.training.checkpoints import Checkpoints, restore
from common.training.forecast import Forecast
from common.training.light_imports import metric_writers, periodic_actions
from common.training.step import State, Trainer
from common.training.tally import Tally
from common.training.writers import open_writer

PROFILED_STEPS = 5
STOP_CHECK_EVERY = 10  # steps between the hosts' agreeing on whether to stop

Inherited = Callable[[], Params | None]  # the weights to start from


class Job(NamedTuple):
    trainer: Trainer
    workdir: epath.Path
    batches: Callable[[int], Generator[Batch, None, None]]  # this host's rows, from a given step on
    previewed: list[Batch]  # requests
    evaluate: Callable[[Model], dict[str, float]]
    inherited: Inherited
    record_data: Callable[[], None]
    announce: Callable[[], None]  # called last, so that a refusal stays one line
    slow_steps: int = 0  # at the start, which the forecast leaves out


def train(job: Job) -> int:
    """Trains or resumes. Returns 0 when done, or the number of the signal that stopped it, with its work saved."""
    trainer, workdir, run, leader = job.trainer, job.workdir, job.trainer.pipeline.run, jax.process_index() == 0
    require_fits(trainer.state_bytes_per_device, "The training state")
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_deferred_signals())
        barrier("checked")
        if leader:
            stack.enter_context(lock.exclusive(workdir))
        barrier("locked")
        (state, saved), start = restore(workdir, trainer.abstract_state) if has_checkpoint(workdir) else ((None, {}), 0)
        if leader:
            # A finished run too keeps new settings, such as its sampler.
            write_run(workdir, run.with_fields(steps=max(start, run.config.steps)))
            job.record_data()
        if start >= run.config.steps:
            log.info("%s is at step %d already. Raise --config.steps to train on.", workdir, start)
            return 0
        job.announce()
        if state is None:
            state = trainer.initial_state(job.inherited())
        else:
            log.info("Resuming from step %d.", start)
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(workdir, run, start)))
        writer = stack.enter_context(contextlib.closing(open_writer(workdir, start)))
        stopped = _Loop(job, trainer.layout.enter(state), Tally(**saved), checkpoints, writer).run(start, signals)
    return (signals[0] if signals else signal.SIGTERM) if stopped else 0


class _Loop:
    def __init__(
        self, job: Job, state: State, tally: Tally, checkpoints: Checkpoints, writer: metric_writers.MetricWriter
    ):
        self.job, self.state, self.tally, self.checkpoints, self.writer = job, state, tally, checkpoints, writer
        self.config, self.layout = job.trainer.config, job.trainer.layout
        self.samplers = Samplers(job.trainer.pipeline, self.layout)
        self.unread: list[tuple[int, dict[str, Scalar]]] = []  # steps with their metrics, still on the devices
        self.began, self.waited, self.images = time.perf_counter(), 0.0, 0  # since the last line of the log

    def run(self, start: int, signals: list[int]) -> bool:
        """Whether a signal stopped it."""
        config, trainer, frozen = self.config, self.job.trainer, None
        logs = self._every(config.log_every, self._log), self._every(config.evaluate_every, self._log)
        save = self._every(config.checkpoint_every, self._save)
        # These come after the save, so that their failure loses no training.
        looks = self._every(config.evaluate_every, self._evaluate), self._every(config.sample_every, self._preview)
        forecast = Forecast(start + self.job.slow_steps, config.steps)
        with self._prefetched(start) as batches, _bar(start, config.steps) as bar, self._profiling() as profile:
            for step in range(start + 1, config.steps + 1):
                asked = time.perf_counter()
                batch, count = next(batches)
                self.waited += time.perf_counter() - asked
                if frozen is None:
                    frozen = load_all(trainer.pipeline.frozen_for_training(batch))
                    frozen = self.layout.enter(put(frozen, self.layout.replicated))
                    trainer.executable(step - 1, self.state, frozen, batch)
                    self.began, self.waited = time.perf_counter(), 0.0
                    bar.unpause()
                profile(step)
                self.state, metrics = trainer.step(step - 1, self.state, frozen, batch)
                self.unread.append((step, metrics))
                self.images += count
                bar.update()
                self._read_metrics(leave=1)  # reading one step behind keeps the device busy
                forecast.after(step)
                for action in logs:
                    action(step)
                saved = save(step)
                if _agreed(bool(signals), step) and step < config.steps:
                    if not saved:
                        self._save(step)
                    log.info("Stopped at step %d. Run the same command to resume.", step)
                    return True
                for action in looks:
                    action(step)
        return False

    def _every(self, steps: int, action: Callable[[int], None]) -> periodic_actions.PeriodicCallback:
        """Also at the last step; never, if `steps` is 0."""
        when = {"every_steps": steps, "on_steps": [self.config.steps]} if steps else {}
        return periodic_actions.PeriodicCallback(**when, callback_fn=lambda step, t: action(step))

    def _read_metrics(self, leave: int = 0) -> None:
        while len(self.unread) > leave:
            step, metrics = self.unread.pop(0)
            self.tally.add(jax.device_get(metrics))
            if self.tally.diverged:
                self.checkpoints.set_aside(step - self.tally.skipped_in_a_row)
                raise UserError(
                    f"The loss or its gradient was not finite for {self.tally.skipped_in_a_row} steps in a row. "
                    "The last good checkpoint is intact. Lower --config.learning_rate and run again."
                )

    def _log(self, step: int) -> None:
        if self.images:  # or this step has its line
            self._read_metrics()
            rate = self.images / (time.perf_counter() - self.began)
            speed = {"images_per_second": rate, "data_wait_seconds": self.waited}
            self.writer.write_scalars(step, self.tally.pop_means() | speed)
            self.checkpoints.check()
            self.began, self.waited, self.images = time.perf_counter(), 0.0, 0

    def _save(self, step: int) -> None:
        self._read_metrics()
        # A state that has begun to fail must not push out the good ones.
        if not self.tally.skipped_in_a_row or step == self.config.steps:
            self.checkpoints.save(step, self.layout.leave(self.state), dataclasses.asdict(self.tally))
            self.writer.flush()  # while the save goes on

    def _evaluate(self, step: int) -> None:
        self.writer.write_scalars(
            step, self.job.evaluate(Model(self.samplers, self.layout.leave(self.state.ema), step))
        )

    def _preview(self, step: int) -> None:
        model: Model = Model(self.samplers, self.layout.leave(self.state.ema), step)
        picture = pictures.by_steps(model, self.job.previewed, self.config.sample_steps)
        if jax.process_index() == 0:
            for name in f"{step:08d}", "latest":
                write_atomically(self.job.workdir / "samples" / f"{name}.png", pictures.png_bytes(picture))
            self.writer.write_images(step, {"samples": picture})

    @contextlib.contextmanager
    def _prefetched(self, start: int) -> Iterator[Iterator[tuple[Batch, int]]]:
        """Batches on the devices, ahead of the step, each with its number of images over all hosts."""

        def fetch(step: int) -> tuple[Batch, int]:
            batch = self.job.trainer.pipeline.on_host(next(batches))
            arrays = {name: value for name, value in batch.items() if isinstance(value, np.ndarray)}
            return self.layout.put_batch(arrays), len(next(iter(arrays.values()))) * jax.process_count()

        steps = grain.MapDataset.range(start, self.config.steps).to_iter_dataset(grain.ReadOptions(0, 0))
        ahead = grain.experimental.ThreadPrefetchIterDataset(steps.map(fetch), prefetch_buffer_size=1)
        with contextlib.closing(self.job.batches(start)) as batches, contextlib.closing(iter(ahead)) as iterator:
            yield iterator

    @contextlib.contextmanager
    def _profiling(self) -> Iterator[Callable[[int], object]]:
        length = {"num_profile_steps": PROFILED_STEPS, "profile_duration_ms": None, "every_secs": None}
        first = self.config.profile_step
        try:
            yield periodic_actions.Profile(logdir=self.job.workdir / "tensorboard", first_profile=first, **length)
        finally:
            if first:
                with contextlib.suppress(RuntimeError):  # unless the run ended inside the trace, it has stopped
                    jax.profiler.stop_trace()


def _bar(start: int, steps: int) -> tqdm:
    with warnings.catch_warnings(action="ignore"):  # a notebook without widgets gets the plain bar
        from tqdm.auto import tqdm

    seconds = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 60
    return tqdm(initial=start, total=steps, unit="step", mininterval=seconds, disable=jax.process_index() > 0)


def _agreed(stop: bool, step: int) -> bool:
    """Whether any host was told to stop. All must save the same step."""
    if jax.process_count() == 1:
        return stop
    return step % STOP_CHECK_EVERY == 0 and not on_all_hosts(not stop)


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects SIGTERM and Ctrl-C, so that the loop can save first. A second Ctrl-C does not wait."""
    received: list[int] = []

    def receive(number: int, frame: object) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, receive) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
