from types import SimpleNamespace

import numpy as np
import pytest

from common.devices import topology


class Gpu(SimpleNamespace):
    platform, device_kind = "gpu", "NVIDIA H100"


def hosts_in_mesh(hosts, fsdp):
    """With one process for each GPU, as under SLURM, and ranks dealt round the hosts."""
    devices = [Gpu(id=rank, process_index=rank, slice_index=rank % hosts) for rank in range(4 * hosts)]
    with topology.made_of(devices):
        mesh = topology.arranged(fsdp)
    assert mesh.shape == (4 * hosts // fsdp, fsdp)
    assert sorted(device.id for device in mesh.flat) == list(range(4 * hosts))
    return np.vectorize(lambda device: device.slice_index)(mesh)


@pytest.mark.parametrize(("hosts", "fsdp", "spanned"), [(1, 2, 1), (3, 2, 1), (4, 4, 1), (4, 8, 2), (2, 8, 2)])
def test_weights_cross_as_few_hosts_as_they_can(hosts, fsdp, spanned):
    assert {len(set(row)) for row in hosts_in_mesh(hosts, fsdp)} == {spanned}
