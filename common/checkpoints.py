"""Orbax checkpoints. The EMA is an item of its own, so that sampling reads nothing else."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from common.errors import UserError
from common.files import is_remote
from common.modules import Params
from common.workdir import Run


def _folder(workdir: epath.Path) -> epath.Path:
    folder = workdir / "checkpoints"
    return folder if is_remote(folder) else epath.Path(os.path.abspath(folder))


class Checkpoints:
    """Saves in the background. An old checkpoint goes only after a newer one is whole."""

    def __init__(self, workdir: epath.Path, run: Run):
        options = ocp.CheckpointManagerOptions(max_to_keep=run.config.keep_checkpoints, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(_folder(workdir), options=options)
        self._run = run

    @property
    def latest(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: Any, progress: dict[str, Any]) -> None:
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(state._replace(ema=None)),
            ema=ocp.args.StandardSave(state.ema),
            progress=ocp.args.JsonSave(progress),
            config=ocp.args.JsonSave(self._run.to_json()),
        )
        with self._plain_failures():
            self._manager.save(step, args=items, force=True)

    def restore(self, like: Any) -> tuple[Any, dict[str, Any]]:
        """The latest state, in the shardings of `like`, and the progress that was saved with it."""
        items = ocp.args.Composite(
            state=ocp.args.StandardRestore(like._replace(ema=None)),
            ema=ocp.args.StandardRestore(like.ema),
            progress=ocp.args.JsonRestore(),
        )
        restored = self._manager.restore(self.latest, args=items)
        return restored["state"]._replace(ema=restored["ema"]), restored["progress"]

    def set_aside(self, step: int) -> None:
        """For a state that no finite step followed. If it was saved, the one before it becomes the latest."""
        self._manager.wait_until_finished()
        if self.latest == step and len(self._manager.all_steps()) > 1 and jax.process_index() == 0:
            aside = self._manager.directory / f"{step}.diverged"
            aside.rmtree(missing_ok=True)
            (self._manager.directory / str(step)).rename(aside)

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        with self._plain_failures():
            self._manager.check_for_errors()

    def close(self) -> None:
        with self._plain_failures():
            self._manager.close()

    @contextlib.contextmanager
    def _plain_failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            cause = str(error).partition("[source locations")[0].splitlines()[0]
            raise UserError(
                f"Could not save to {self._manager.directory}, whose earlier checkpoints are intact. "
                f"If the disk is full, free some space and run again. ({cause})"
            ) from error


def read_ema(workdir: epath.Path, like: Params) -> tuple[Params, int]:
    """The newest averaged weights and their step. Training may go on meanwhile."""
    steps = ocp.utils.checkpoint_steps(_folder(workdir))
    if not steps:
        raise UserError(f"{workdir} has no whole checkpoint yet. Train until its first one is saved.")
    with ocp.StandardCheckpointer() as checkpointer:
        params = checkpointer.restore(_folder(workdir) / str(max(steps)) / "ema", like)
    return jax.block_until_ready(params), max(steps)
