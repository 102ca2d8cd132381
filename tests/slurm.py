"""A real Slurm with all its files in one folder: one node on loopback, or two in network namespaces."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import free_port, wait_until

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
FirstJobId={first_job}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
SlurmdTimeout=15
ReturnToService=2
KillWait=5
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""
ONE_NODE = """CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000"""
TWO_NODES = """CommunicationParameters=NoCtldInAddrAny
NodeName=node[1-2] NodeAddr=10.78.0.[1-2] CPUs=2 RealMemory=4000"""
BRIDGE, CONTROLLER = "ostro-bridge", "10.78.0.254"
HOSTS = "127.0.0.1 localhost\n10.78.0.1 node1\n10.78.0.2 node2\n"


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def connect_two_nodes(stack):
    ip("link", "add", BRIDGE, "up", "type", "bridge")
    stack.callback(ip, "link", "delete", BRIDGE)
    ip("address", "add", f"{CONTROLLER}/24", "dev", BRIDGE)
    for number in (1, 2):
        node = f"ostro-node{number}"
        ip("netns", "add", node)
        stack.callback(ip, "netns", "delete", node)
        ip("link", "add", node, "master", BRIDGE, "up", "type", "veth", "peer", "wire", "netns", node)
        ip("-n", node, "address", "add", f"10.78.0.{number}/24", "dev", "wire")
        for interface in ("lo", "wire"):
            ip("-n", node, "link", "set", interface, "up")


def power_off(number):
    """Kill all that runs on a node, with no word to the others."""
    node = f"ostro-node{number}"
    ip("link", "set", node, "down")
    for process in ip("netns", "pids", node).split():
        with suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGKILL)


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True, check=False).stdout.strip()


def job_state(job):
    return slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")


@contextmanager
def cluster(nodes=1):
    """Yields a function that boots a node."""
    if os.geteuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)  # as munged demands

        def start(*command):
            log = stack.enter_context((folder / f"{command[0]}.log").open("a"))
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)

        host, ports = socket.gethostname().partition(".")[0], [free_port(), free_port()]
        # A job's id picks the port of its rendezvous, and the clusters of pytest's workers share one host.
        first_job = 1 + 100 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
        address, listed = (CONTROLLER, TWO_NODES) if nodes == 2 else ("127.0.0.1", ONE_NODE.format(host=host))
        configuration = CONFIGURATION.format(
            host=host, ports=ports, folder=folder, first_job=first_job, address=address, nodes=listed
        )
        (folder / "hosts").write_text(f"{HOSTS}{address} {host}\n")

        def named(name, daemon):
            own = f"hostname {name} && mount --bind {folder}/hosts /etc/hosts && exec {daemon} -D"
            return "unshare", "--mount", "--uts", "sh", "-c", own

        def boot(number):
            ip("link", "set", f"ostro-node{number}", "up")
            start("nsenter", f"--net=/run/netns/ostro-node{number}", *named(f"node{number}", "slurmd"))

        if nodes == 2:
            connect_two_nodes(stack)
        (folder / "slurm.conf").write_text(configuration)
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(folder / "slurm.conf"))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{option}={folder}/munge.{end}" for option, end in files.items()))
        wait_until((folder / "munge.socket").exists, 20)
        if nodes == 1:
            start("slurmctld", "-D")
            start("slurmd", "-D")
        else:
            start(*named(host, "slurmctld"))
            for number in (1, 2):
                stack.callback(power_off, number)
                boot(number)
        try:
            wait_until(lambda: slurm("sinfo", "--noheader", "--format=%T") == "idle", 40)
            yield boot
        finally:
            print(*(log.read_text()[-3000:] for log in folder.glob("*.log")))  # shown if a test fails
            slurm("scancel", "--partition=all")
            wait_until(lambda: not slurm("squeue", "--noheader"), 90)
