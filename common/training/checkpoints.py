"""Orbax checkpoints, which are verified as they are read. The EMA is an item of its own, for sampling."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from common.arrays import Params
from common.devices.hosts import barrier, on_all_hosts
from common.errors import UserError
from common.log import log
from common.storage.files import is_remote, parse_object
from common.storage.workdir import Run, step_folders
from common.training import checksums
from common.training.step import State

NO_EMA: Any = None


def _folder(workdir: epath.Path) -> epath.Path:
    folder = workdir / "checkpoints"
    return folder if is_remote(folder) else epath.Path(os.path.abspath(folder))


class Checkpoints:
    """Saves in the background. An old checkpoint goes only after a newer one is whole."""

    def __init__(self, workdir: epath.Path, run: Run, start: int):
        """`start` is the step that `restore` gave. Any later one is damaged, and makes way."""
        self._folder, self._run = _folder(workdir), run
        for step in step_folders(workdir) if jax.process_index() == 0 else ():
            if step > start:
                log.warning("Checkpoint %d cannot be used, and is renamed %d.damaged.", step, step)
                self._rename(step, "damaged")
        barrier("tidied")
        options = ocp.CheckpointManagerOptions(max_to_keep=run.config.keep_checkpoints, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def save(self, step: int, state: State, tally: dict[str, Any]) -> None:
        arrays = {"state": state._replace(ema=NO_EMA), "ema": state.ema}
        sums = {name: checksums.of_arrays(tree) for name, tree in arrays.items()}
        items = ocp.args.Composite(
            **{name: ocp.args.StandardSave(tree) for name, tree in arrays.items()},
            progress=ocp.args.JsonSave(tally),
            config=ocp.args.JsonSave(self._run.to_json()),
            checksums=ocp.args.JsonSave(sums | {"progress": checksums.of_json(tally), "step": step}),
        )
        with self._plain_failures():
            self._manager.save(step, args=items, force=True)

    def set_aside(self, step: int) -> None:
        """For a state that no finite step followed. If it was saved, the one before it becomes the latest."""
        self._manager.wait_until_finished()
        if self._manager.latest_step() == step and len(self._manager.all_steps()) > 1 and jax.process_index() == 0:
            self._rename(step, "diverged")

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        with self._plain_failures():
            self._manager.check_for_errors()

    def close(self) -> None:
        with self._plain_failures():
            self._manager.close()

    def _rename(self, step: int, reason: str) -> None:
        aside = self._folder / f"{step}.{reason}"
        aside.rmtree(missing_ok=True)
        (self._folder / str(step)).rename(aside)

    @contextlib.contextmanager
    def _plain_failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            raise UserError(
                f"Could not save to {self._folder}, whose earlier checkpoints are intact. "
                f"If the disk is full, free some space and run again. ({_cause(error)})"
            ) from error


def restore(workdir: epath.Path, like: State) -> tuple[tuple[State, dict[str, Any]], int]:
    """The newest sound state, in the shardings of `like`, with the tally saved beside it; and its step."""

    def read(folder: epath.Path) -> tuple[State, dict[str, Any]]:
        state, ema = _arrays(folder, "state", like._replace(ema=NO_EMA)), _arrays(folder, "ema", like.ema)
        tally = _on_every_host(lambda: _verified_json(folder, "progress"))
        return state._replace(ema=ema), tally

    return _newest_sound(workdir, like.ema, read)


def read_ema(workdir: epath.Path, like: Params) -> tuple[Params, int]:
    """The newest sound averaged weights and their step. Training may go on meanwhile."""
    return _newest_sound(workdir, like, lambda folder: _arrays(folder, "ema", like))


class _Damaged(Exception):
    pass


def _newest_sound[T](workdir: epath.Path, weights: Params, read: Callable[[epath.Path], T]) -> tuple[T, int]:
    folders = [_folder(workdir) / str(step) for step in reversed(step_folders(workdir))]
    if folders and all(misfit := _misfit(folder, weights) for folder in folders):
        fix = "Undo any edit of config.json or of the network's code, or use a new workdir."
        raise UserError(f"The weights in {workdir} are another network's: {misfit}. {fix}")
    faults: list[str] = []
    for step in reversed(step_folders(workdir)):
        try:
            contents = read(_folder(workdir) / str(step))
        except _Damaged as error:
            faults.append(f"Checkpoint {step} of {workdir} is damaged ({error}).")
            continue
        for fault in faults:
            log.warning("%s Using step %d instead.", fault, step)
        return contents, step
    if not faults:
        raise UserError(f"{workdir} has no checkpoint yet. Train until its first one is saved.")
    raise UserError(f"{faults[0]} No other is sound. Undo any edit of config.json, restore a copy, or start anew.")


def _misfit(folder: epath.Path, weights: Params) -> str:
    """The first tensor that was saved with another shape or not at all. What cannot be read is damaged instead."""
    with contextlib.suppress(Exception), contextlib.closing(ocp.StandardCheckpointHandler()) as handler:
        stored, wanted = (
            {k: tuple(x.shape) for k, x in xs.items()} for xs in (handler.metadata(folder / "ema"), weights)
        )
        for name, _ in sorted(stored.items() ^ wanted.items()) if stored else ():
            return f"{name} was {stored.get(name, 'absent')}, and is now {wanted.get(name, 'absent')}"
    return ""


def _arrays[T](folder: epath.Path, item: str, like: T) -> T:
    def read() -> T:
        with contextlib.closing(ocp.StandardCheckpointHandler()) as handler:  # a Checkpointer would wait for all hosts
            return jax.block_until_ready(handler.restore(folder / item, args=ocp.args.StandardRestore(like)))

    tree = _on_every_host(read)
    found = checksums.of_arrays(tree)
    _on_every_host(lambda: _verify(folder, item, found))
    return tree


def _verified_json(folder: epath.Path, item: str) -> dict[str, Any]:
    value = parse_object((folder / item / "metadata").read_bytes())
    _verify(folder, item, checksums.of_json(value))
    return value


def _verify(folder: epath.Path, item: str, found: object) -> None:
    if (folder / "checksums").exists():  # the first releases kept none
        stored = parse_object((folder / "checksums" / "metadata").read_bytes())
        if (stored[item], str(stored["step"])) != (found, folder.name):
            raise ValueError(f"its {item} is not what was saved")


def _on_every_host[T](read: Callable[[], T]) -> T:
    """Each host reads its own shards, and all must give up on a checkpoint together."""
    try:
        contents = read()
    except Exception as error:  # damage shows as nearly any kind, from Orbax, TensorStore or a parser
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            raise
        on_all_hosts(False)
        raise _Damaged(_cause(error)) from error
    if not on_all_hosts(True):
        raise _Damaged("another host cannot read it")
    return contents


def _cause(error: BaseException) -> str:
    if error.__cause__:
        return _cause(error.__cause__)
    return str(error).partition("[source locations")[0].partition("\n")[0][:200] or type(error).__name__
