"""A Slurm cluster of one node, on loopback, whose daemons keep all their files in one folder."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MailProg=/bin/true
NodeName={host} NodeAddr={address} CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


def wait_until(condition, seconds=100):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@contextmanager
def cluster():
    """Yield the environment in which Slurm's commands reach the cluster."""
    host = socket.gethostname().partition(".")[0]
    if not all(shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")):
        pytest.skip("Slurm is not installed")
    if not (address := socket.gethostbyname(host)).startswith("127."):
        pytest.skip("Slurm listens on the address of the host's name, which is not loopback")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # pytest's is too long for a socket.
        folder.chmod(0o755)
        with socket.create_server((address, 0)) as first, socket.create_server((address, 0)) as second:
            ports = [server.getsockname()[1] for server in (first, second)]
        settings = CONFIGURATION.format(host=host, address=address, ports=ports, user=getpass.getuser(), folder=folder)
        (folder / "slurm.conf").write_text(settings)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
        environment |= {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf")}

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL))
            stack.callback(daemon.terminate)

        def output(*command):
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{option}={folder}/munge.{end}" for option, end in files.items()))
        wait_until((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: output("sinfo", "--noheader", "--format=%T") == "idle\n")
        try:
            yield environment
        finally:
            output("scancel", "--partition=all")
            wait_until(lambda: not output("squeue", "--noheader"))
