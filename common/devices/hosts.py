"""Many processes as one job: joining them, and agreeing among them."""

import os

import jax
import numpy as np
from jax.experimental import multihost_utils

from common.errors import UserError, require

_TASK_COUNTS = {"SLURM_STEP_NUM_TASKS": "SLURM", "OMPI_COMM_WORLD_SIZE": "Open MPI"}


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """`auto` asks Cloud TPU, SLURM or Open MPI, `none` stays alone, and anything else is the first host's address."""
    for variable, launcher in _TASK_COUNTS.items():
        if coordinator is None and (tasks := os.environ.get(variable, "1")) != "1":
            fix = "Add --coordinator=auto to make them one job, or --coordinator=none if each has work of its own."
            raise UserError(f"This is one of {tasks} tasks of {launcher}. {fix}")
    if coordinator in (None, "none"):
        # A TPU pod's runtime joins the devices by itself, but not the processes.
        alone = jax.process_count() == 1 or jax.distributed.is_initialized()
        require(alone, f"This is one of {jax.process_count()} hosts. Add --coordinator=auto on each of them.")
        return
    jax.config.update("jax_enable_preemption_service", False)  # the training loop handles SIGTERM itself
    if coordinator == "auto":
        try:
            jax.distributed.initialize()
        except ValueError:
            raise UserError("No cluster was found. Give --coordinator=ADDRESS:PORT, or leave it out.") from None
    else:
        message = "With a --coordinator address, give --process_count=N and a --process_index from 0 to N − 1."
        require(count is not None and index is not None and 0 <= index < count, message)
        bind = coordinator if coordinator.startswith(("127.", "localhost:")) else None
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": bind}
        jax.distributed.initialize(coordinator, count, index, **options)  # type: ignore[arg-type]
    barrier("joined")  # now, since the first exchange times out if some host is still reading its data


def barrier(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def on_all_hosts(condition: bool) -> bool:
    return condition if jax.process_count() == 1 else bool(multihost_utils.process_allgather(np.array(condition)).all())
