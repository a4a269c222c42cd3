"""The training loop: resume, step, log, sample, evaluate, save."""

import concurrent.futures
import contextlib
import dataclasses
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import tqdm
from etils import epath

from common.config import override
from common.data import Batch
from common.devices.hosts import barrier, on_all_hosts
from common.devices.parallel import put, require_fits
from common.errors import UserError
from common.log import log
from common.networks.blueprint import Params
from common.pipeline import load_all
from common.reporting import pictures
from common.sampling.model import Model
from common.storage import lock
from common.storage.files import write_atomically
from common.storage.workdir import Run, check_trainable, has_checkpoint, write_run
from common.training.checkpoints import Checkpoints, restore
from common.training.step import State, Trainer
from common.training.tally import Progress
from common.training.writers import open_writer

PROFILED_STEPS = 5
STOP_CHECK_EVERY = 10  # steps between the hosts' agreeing on whether to stop


class Job(NamedTuple):
    run: Run
    trainer: Trainer
    batches: Callable[[int], Generator[Batch, None, None]]  # this host's rows, from a given step on
    preview_rows: list[Batch]
    evaluate: Callable[[Model], dict[str, float]]
    inherited: Callable[[], Params | None]
    record_data: Callable[[], None]


def train(job: Job, workdir: epath.Path) -> int:
    """Trains or resumes. Returns 0 when done, or the number of the signal that stopped it, with its work saved."""
    run, trainer, leader = job.run, job.trainer, jax.process_index() == 0
    require_fits(trainer.state_bytes_per_device, "The training state")
    check_trainable(workdir, run)
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_deferred_signals())
        barrier("checked")
        if leader:
            stack.enter_context(lock.exclusive(workdir))
        barrier("locked")
        (state, saved), start = restore(workdir, trainer.abstract_state) if has_checkpoint(workdir) else ((None, {}), 0)
        if leader:
            # A finished run too keeps new settings, such as its sampler.
            write_run(workdir, Run(override(run.config, {"steps": max(start, run.config.steps)}), run.data))
            job.record_data()
        if start >= run.config.steps:
            log.info("%s is at step %d already. Raise --config.steps to train on.", workdir, start)
            return 0
        if state is None:
            state = trainer.initial_state(job.inherited())
        else:
            log.info("Resuming from step %d.", start)
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(workdir, run, start)))
        writer = stack.enter_context(contextlib.closing(open_writer(workdir, start)))
        stopped = _run_steps(job, workdir, state, Progress(**saved), checkpoints, writer, signals)
    return (signals[0] if signals else signal.SIGTERM) if stopped else 0


def _run_steps(
    job: Job,
    workdir: epath.Path,
    state: State,
    progress: Progress,
    checkpoints: Checkpoints,
    writer: Any,
    signals: list[int],
) -> bool:
    config, trainer, layout = job.run.config, job.trainer, job.trainer.layout
    start, model = int(state.step), Model(job.run, trainer.pipeline, {}, 0, layout)
    batches = _prefetched(job, start)
    state, frozen, unread, meter = layout.enter(state), None, [], _Meter()

    def due(every: int) -> bool:
        return every > 0 and (step % every == 0 or step == config.steps)

    with contextlib.closing(batches), _bar(start, config.steps) as bar:
        for step in range(start + 1, config.steps + 1):
            with meter.waiting():
                batch, rows = next(batches)
            if frozen is None:
                frozen = layout.enter(put(load_all(trainer.pipeline.frozen_for_training(batch)), layout.replicated))
                trainer.executable(step - 1, state, frozen, batch)
                meter = _Meter()
                bar.unpause()
            _profile(config.profile_step, config.steps, step, workdir, state)
            state, metrics = trainer.step(step - 1, state, frozen, batch)
            unread.append((metrics, step))
            meter.images += rows
            bar.update()

            stop = _agreed(bool(signals), step) and step < config.steps
            logged = due(config.log_every) or due(config.evaluate_every)
            save = due(config.checkpoint_every) or stop
            # Reading one step behind keeps the device busy.
            while len(unread) > (0 if logged or save else 1):
                metrics, its_step = unread.pop(0)
                progress.add(jax.device_get(metrics))
                if progress.diverged:
                    checkpoints.set_aside(its_step - progress.skipped_in_a_row)
                    raise UserError(
                        f"The loss or its gradient was not finite for {progress.skipped_in_a_row} steps in a row. "
                        "The last good checkpoint is intact. Lower --config.learning_rate and run again."
                    )

            if logged:
                writer.write_scalars(step, progress.pop_means() | meter.rates())
                checkpoints.check()
                meter = _Meter()
            # A state that has begun to fail must not push out the good ones.
            if save and (not progress.skipped_in_a_row or step == config.steps):
                checkpoints.save(step, layout.leave(state), dataclasses.asdict(progress))
                writer.flush()  # while the save goes on
            if stop:
                log.info("Stopped at step %d. Run the same command to resume.", step)
                return True
            # These come after the save, so that their failure loses no training.
            if due(config.evaluate_every) or due(config.sample_every):
                _inspect(job, model.with_weights(layout.leave(state.ema), step), due, workdir, writer)
    return False


def _inspect(job: Job, model: Model, due: Callable[[int], bool], workdir: epath.Path, writer: Any) -> None:
    if due(job.run.config.evaluate_every):
        writer.write_scalars(model.step, job.evaluate(model))
    if due(job.run.config.sample_every):
        _preview(model, job.preview_rows, workdir, writer)


def _preview(model: Model, rows: list[Batch], workdir: epath.Path, writer: Any) -> None:
    picture = pictures.by_steps(model, rows, model.run.config.sample_steps)
    if jax.process_index() == 0:
        for name in f"{model.step:08d}", "latest":
            write_atomically(workdir / "samples" / f"{name}.png", pictures.png_bytes(picture))
        writer.write_images(model.step, {"samples": picture})


def _prefetched(job: Job, start: int) -> Any:
    """Batches on the devices, one ahead of the step, with their global row counts."""
    batches = job.batches(start)

    def fetch() -> tuple[Batch, int]:
        batch = job.trainer.pipeline.on_host(next(batches))
        arrays = {name: value for name, value in batch.items() if isinstance(value, np.ndarray)}
        return job.trainer.layout.put_batch(arrays), len(next(iter(arrays.values()))) * jax.process_count()

    with contextlib.closing(batches), concurrent.futures.ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(fetch)
        while True:
            ready, upcoming = upcoming, thread.submit(fetch)
            yield ready.result()


class _Meter:
    def __init__(self) -> None:
        self.began, self.waited, self.images = time.perf_counter(), 0.0, 0

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.waited += time.perf_counter() - began

    def rates(self) -> dict[str, float]:
        return {"images_per_second": self.images / (time.perf_counter() - self.began), "data_wait_seconds": self.waited}


def _bar(start: int, steps: int) -> tqdm.tqdm:
    seconds = 0.2 if sys.stderr.isatty() else 60
    return tqdm.tqdm(initial=start, total=steps, unit="step", mininterval=seconds, disable=jax.process_index() > 0)


def _profile(first: int, last: int, step: int, workdir: epath.Path, state: State) -> None:
    if step == first < last:
        jax.profiler.start_trace(str(workdir / "tensorboard"))
    elif first and step == min(first + PROFILED_STEPS, last):
        jax.block_until_ready(state)
        with contextlib.suppress(RuntimeError):  # a run that resumed in between has no trace to stop
            jax.profiler.stop_trace()


def _agreed(stop: bool, step: int) -> bool:
    """Whether any host was told to stop. All must save the same step."""
    if jax.process_count() == 1:
        return stop
    return step % STOP_CHECK_EVERY == 0 and not on_all_hosts(not stop)


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects SIGTERM and Ctrl-C, so that the loop can save first. A second Ctrl-C does not wait."""
    received: list[int] = []

    def receive(number: int, frame: Any) -> None:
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
