"""What keeps CPUs fast, checked by counting and not by the clock."""

import platform
import statistics
import subprocess
import sys

import jax.numpy as jnp
import pytest

from common.networks.backend import compiler
from common.networks.backend.selection import on_cpu
from tests import runs

pytestmark = pytest.mark.skipif(not on_cpu(), reason="Accelerators are left alone.")

PAGE_FAULTS = """
import resource, jax.numpy as jnp
from common import runtime
from common.networks.backend import allocator
from common.networks.backend import compiler

%s
x = jnp.ones((4096, 8))
call = compiler.jit(lambda x: (compiler.materialised(x @ x.T) @ x).sum())
allocator.make_room()
for _ in range(12):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    call(x).block_until_ready()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def test_a_materialised_sum_is_computed_once():
    def additions(keep):
        def stream(x, branches):
            seen = []
            for branch in branches:
                x = keep(x + branch)
                seen.append(x * x)
            return seen

        x = jnp.ones((64, 64))
        return compiler.jit(stream).lower(x, [x] * 6).compile().as_text().count(" add(")

    assert additions(compiler.materialised) == 6 < additions(lambda x: x)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's allocator is tuned.")
@pytest.mark.parametrize("tuning", ["runtime.configure_process()", "(scope := runtime.own_cpu()).__enter__()"])
def test_later_calls_reuse_the_working_memory(tuning):
    first, *later = map(
        int, subprocess.check_output([sys.executable, "-c", PAGE_FAULTS % tuning], cwd=runs.ROOT).split()
    )
    # A thread may still hold the block as a call begins, and that one call then takes a second.
    assert statistics.median(later) < first / 20
