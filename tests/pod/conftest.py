"""SLURM and a storage emulator, on loopback."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

EMULATOR = "http://127.0.0.1:9023"
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
KillWait=90
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    # These libraries probe cloud metadata servers.
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this with make pod-check."
    subprocess.check_call("ip link set lo up".split())
    subprocess.check_call("ip address add 127.0.0.2/8 dev lo".split())  # or SLURM's look-ups find no network
    folder, programs = tmp_path_factory.mktemp("services"), Path(sys.executable).parent
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, host=socket.gethostname().partition(".")[0]))
    (folder / "munge.key").write_bytes(os.urandom(64))
    os.environ |= {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "SLURM_CONF": str(folder / "slurm.conf"),
        "STORAGE_EMULATOR_HOST": EMULATOR,  # gcsfs
        "TENSORSTORE_GCS_HTTP_URL": EMULATOR,  # Orbax's arrays
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": EMULATOR,  # ArrayRecord
        "FSSPEC_GCS_TOKEN": "anon",
        "NO_PROXY": "*",
        "no_proxy": "*",
    }
    munge_files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    commands = {
        "munged": ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *munge_files],
        "storage": [sys.executable, Path(__file__).with_name("emulator.py"), EMULATOR.rpartition(":")[2]],
        "slurmctld": ["slurmctld", "-D"],
        "slurmd": ["slurmd", "-D", "-N", "localhost"],
    }
    processes = []
    try:
        for name, command in commands.items():
            with open(folder / f"{name}.log", "w") as log:
                processes.append(subprocess.Popen(command, stdout=log, stderr=log, cwd=folder))
            eventually((folder / "munge.socket").exists)
        eventually(lambda: b"idle" in subprocess.run(["sinfo"], capture_output=True).stdout)
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()
