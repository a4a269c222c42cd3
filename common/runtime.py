"""Process-wide settings: the compilation cache, the allocator, the log and many hosts."""

import importlib.metadata
import importlib.util
import logging
import os
import sys
from pathlib import Path

import absl.logging
import jax
import tqdm

from common.backend import allocator
from common.cache import cache_dir
from common.errors import UserError, require

NVIDIA_DEVICES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # the last is WSL's


def enable_compilation_cache() -> None:
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def configure_process(cpu_only: bool = False) -> None:
    """For the command line, which owns its process."""
    enable_compilation_cache()
    if cpu_only:
        jax.config.update("jax_platforms", "cpu")
    if not _may_have_accelerator():
        skip_idle_plugins()
        allocator.keep_freed_memory()


def skip_idle_plugins() -> None:
    """With no GPU, the `plan` extra's CUDA plugin would look for its libraries, and print a traceback."""
    if not _may_have_accelerator():
        jax.config.update("jax_platforms", "cpu")


def _may_have_accelerator() -> bool:
    """Asking JAX for its backend would start it too soon."""
    if asked := jax.config.values["jax_platforms"]:
        return asked != "cpu"
    plugins = {entry.value for entry in importlib.metadata.entry_points(group="jax_plugins")}
    if not any(map(os.path.exists, NVIDIA_DEVICES)):
        plugins = {name for name in plugins if "xla_cuda" not in name}
    return bool(plugins or importlib.util.find_spec("libtpu"))


def log_plainly() -> None:
    """Our messages and CLU's on the first host, and anyone's warnings, above the progress bar."""
    ours, first_host = str(Path(__file__).parent.parent), jax.process_index() == 0
    packages = tuple(f"{ours}/{name}/" for name in ("commands", "common", "input_pipeline", "tim", "bridge"))

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            wanted = first_host and (record.pathname.startswith(packages) or "/clu/" in record.pathname)
            if wanted or record.levelno >= logging.WARNING:
                tqdm.tqdm.write(record.getMessage(), sys.stderr)

    logging.root.handlers = [Handler()]
    absl.logging.get_absl_logger().setLevel(logging.INFO)


def join_hosts(coordinator: str, count: int | None, index: int | None) -> None:
    """`auto` asks Cloud TPU, SLURM or Open MPI. Otherwise `coordinator` is the first host's ADDRESS:PORT."""
    # The training loop handles SIGTERM itself.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator == "auto":
        try:
            jax.distributed.initialize()
        except ValueError:
            raise UserError("No cluster was found. Give --coordinator=ADDRESS:PORT, or leave it out.") from None
        return
    require(
        count is not None and index is not None and 0 <= index < count,
        "With a --coordinator address, give --process_count=N and a --process_index from 0 to N − 1.",
    )
    local = coordinator.startswith(("127.", "localhost:"))
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if local else None,
    )
