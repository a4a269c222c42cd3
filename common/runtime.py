"""What anystep wants of its process. The command line sets it for good, and a Python call only while it lasts."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from unittest import mock

import fsspec.config
import jax
from jax._src import compilation_cache, config
from jaxlib import xla_client
from PIL import Image
from tqdm import tqdm

from common.devices import topology
from common.networks.backend import allocator
from common.storage.cache import cache_dir

NVIDIA_DEVICES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # the last is WSL's
_for_good = contextlib.ExitStack()


def configure_process(cpu_only: bool = False) -> None:
    """Gives the process over to anystep. With no accelerator it also tunes the allocator, so call it before JAX."""
    _for_good.close()
    _for_good.enter_context(_libraries())
    if cpu_only or not _may_have_accelerator():
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        if allocator.can_be_tuned():
            _for_good.enter_context(allocator.keeping_freed_memory())


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """For one call from Python. Whatever the caller has set wins, and all is as it was afterwards."""
    # With no GPU, the `plan` extra's CUDA plugin would look for its libraries, and print a traceback.
    with contextlib.nullcontext() if _may_have_accelerator() else config.jax_platforms("cpu"):
        jax.devices()
    variables = set(os.environ)
    try:
        # Without a handler, Orbax would add one for good.
        with _libraries(), mock.patch.object(logging.root, "handlers", logging.root.handlers or [_PlainHandler()]):
            yield
    finally:
        for name in os.environ.keys() - variables:
            del os.environ[name]


@contextlib.contextmanager
def own_cpu() -> Iterator[None]:
    """The allocator's tuning, for one run. JAX's own CPU is asynchronous for good, so meshes get another."""
    with contextlib.ExitStack() as stack:
        if jax.default_backend() == "cpu" and jax.device_count() == 1 and allocator.can_be_tuned():
            stack.enter_context(allocator.keeping_freed_memory())
            stack.enter_context(topology.made_of([_synchronous_cpu()]))
            stack.enter_context(jax.default_device(_synchronous_cpu()))
        yield


@functools.cache
def _synchronous_cpu() -> jax.Device:  # type: ignore[valid-type]
    return xla_client.make_cpu_client(asynchronous=False).devices()[0]  # type: ignore[attr-defined]


@contextlib.contextmanager
def _libraries() -> Iterator[None]:
    os.environ.setdefault("EPATH_USE_TF", "false")  # or, with the tfds extra, TensorFlow would take gcsfs's place
    os.environ.setdefault("NO_GCE_CHECK", "true")  # or importing TFDS probes the network
    # Or gcsfs would keep a folder's listing for ever, and never see what Orbax or another host writes there.
    buckets = mock.patch.dict(fsspec.config.conf, gcs={"use_listings_cache": False} | fsspec.config.conf.get("gcs", {}))
    with (
        buckets,
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        cached_compilation(),
    ):
        yield


@contextlib.contextmanager
def cached_compilation() -> Iterator[None]:
    """Keeps compiled programs in anystep's cache, unless JAX has been given one."""
    if config.compilation_cache_dir.value:
        yield
        return
    folder, read = cache_dir() / "xla", compilation_cache.get_executable_and_time

    def read_or_drop(key: str, *args: object) -> object:
        """JAX writes an entry in place, and never replaces one that a kill has cut short."""
        try:
            return read(key, *args)  # type: ignore[arg-type]
        except Exception:  # from zlib, zstd or XLA
            (folder / f"{key}-cache").unlink(missing_ok=True)
            return None, None

    with contextlib.ExitStack() as stack:
        stack.enter_context(config.compilation_cache_dir(str(folder)))
        stack.enter_context(config.persistent_cache_min_compile_time_secs(0.2))
        stack.enter_context(mock.patch.object(compilation_cache, "get_executable_and_time", read_or_drop))
        compilation_cache.reset_cache()  # JAX looks only once whether it has one
        stack.callback(compilation_cache.reset_cache)
        yield


def _may_have_accelerator() -> bool:
    """Asking JAX for its backend would start it too soon."""
    if asked := config.jax_platforms.value:
        return asked != "cpu"
    plugins = {entry.value for entry in importlib.metadata.entry_points(group="jax_plugins")}
    if not any(map(os.path.exists, NVIDIA_DEVICES)):
        plugins = {name for name in plugins if "xla_cuda" not in name}
    return bool(plugins or importlib.util.find_spec("libtpu"))


def own_the_log() -> None:
    """For the command line. When one array fails, Orbax drops its other tasks, and each would print a traceback."""

    def report(unraisable: "sys.UnraisableHookArgs") -> None:
        files = [frame.filename for frame in traceback.extract_tb(unraisable.exc_traceback)]
        if not any("/orbax/" in file or "/asyncio/" in file for file in files):
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook, logging.root.handlers = report, [_PlainHandler()]
    logging.getLogger("asyncio").disabled = True


class _PlainHandler(logging.Handler):
    """Our messages on the first host, and anyone's warnings, above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or (record.name == "anystep" and jax.process_index() == 0):
            tqdm.write(record.getMessage(), sys.stderr)
