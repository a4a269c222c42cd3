"""Process-wide settings: the compilation cache, the allocator and the log."""

import importlib.metadata
import importlib.util
import logging
import os
import sys
from pathlib import Path
from typing import Any

import absl.logging
import jax
import tqdm
from jax._src import compilation_cache

from common.networks.backend import allocator
from common.storage.cache import cache_dir
from common.storage.files import configure_buckets

NVIDIA_DEVICES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # the last is WSL's


def enable_compilation_cache() -> None:
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        _drop_damaged_entries(cache_dir() / "xla")


def _drop_damaged_entries(folder: Path) -> None:
    """JAX writes an entry in place, and never replaces one that a kill has cut short. It has no setting for this."""
    read = compilation_cache.get_executable_and_time

    def read_or_drop(key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return read(key, *args, **kwargs)
        except Exception:  # from zlib, zstd or XLA
            (folder / f"{key}-cache").unlink(missing_ok=True)
            return None, None

    compilation_cache.get_executable_and_time = read_or_drop  # type: ignore[assignment]


def configure_process(cpu_only: bool = False) -> None:
    """For the command line, which owns its process."""
    enable_compilation_cache()
    configure_buckets()
    if cpu_only or not _may_have_accelerator():
        jax.config.update("jax_platforms", "cpu")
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
    first_host = jax.process_index() == 0

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            wanted = first_host and (record.name == "anystep" or "/clu/" in record.pathname)
            if wanted or record.levelno >= logging.WARNING:
                tqdm.tqdm.write(record.getMessage(), sys.stderr)

    logging.root.handlers = [Handler()]
    absl.logging.get_absl_logger().setLevel(logging.INFO)
