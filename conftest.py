import os
import sys
import tempfile

import pytest

os.environ["JAX_PLATFORMS"] = os.environ.get("ANYSTEP_TEST_PLATFORM", "cpu")
if os.environ["JAX_PLATFORMS"] == "cpu":  # the tests spend far longer compiling than computing
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ["NO_GCE_CHECK"] = "true"  # keeps TFDS off the network
# As common/pretrained/hub.py does, for the tests that call other libraries' loaders first.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 2_000_000))
_cache = tempfile.TemporaryDirectory()
os.environ["ANYSTEP_CACHE"] = os.environ.setdefault("ANYSTEP_TEST_CACHE", _cache.name)  # the workers share it


@pytest.fixture
def float64():
    import jax

    with jax.enable_x64():
        yield


@pytest.fixture
def accelerator():
    """The local accelerator's path, or on a CPU a GPU's."""
    from common.networks.backend import selection

    with selection.using("gpu" if selection.on_cpu() else selection.backend()):
        yield


@pytest.fixture(params=["local", "gpu"])
def backend(request):
    """The local device's path, and a GPU's with plain attention."""
    from common.networks.backend import selection

    with selection.using(selection.backend() if request.param == "local" else "gpu"):
        yield


@pytest.fixture(scope="session")
def anystep():
    """Runs the command line in this process, and returns its exit status."""
    from anystep import cli

    def run(*arguments):
        cli.FLAGS.unparse_flags()
        argv, sys.argv = sys.argv, ["anystep", *map(str, arguments)]
        try:
            with pytest.raises(SystemExit) as exit_info:
                cli.run()
        finally:
            sys.argv = argv
        return exit_info.value.code

    return run
