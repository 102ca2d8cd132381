import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import ExitStack

import psutil
import pytest

from ostro import api
from ostro.api import InputError, RunError
from ostro.runtime.launch import launch
from ostro.runtime.machine import LOOPBACK_ONLY
from ostro.runtime.worker import interface_of, source_address
from ostro.setup import ranks
from tests.ranks import on_ranks
from tests.support import RunFolder, bits, events, saved_steps, start_ostro, wait_until

LONG = "train.steps=100000"


def has_reached(run, step):
    return (run.metrics.last() or {"step": 0})["step"] >= step


def fail_on_rank_one(world):
    if world.rank == 1:
        raise ZeroDivisionError("planted")
    world.barrier()


def test_an_error_is_told_once_with_its_rank():
    with pytest.raises(RunError) as caught:
        launch(f"{__name__}:fail_on_rank_one", {}, 2)
    assert str(caught.value).startswith("Rank 1 failed") and str(caught.value).count("Traceback") == 1
    assert "ZeroDivisionError: planted" in str(caught.value)


@pytest.mark.parametrize(("number", "processes"), [(signal.SIGINT, 2), (signal.SIGTERM, 1)])
def test_a_signal_saves_and_exits_and_a_live_folder_is_refused(recipe_file, train, number, processes):
    run = RunFolder(recipe_file.with_name("run"))
    with start_ostro("train", recipe_file, LONG, "--nproc", processes, "--json") as process:
        try:
            wait_until(lambda: has_reached(run, 2))
            with pytest.raises(InputError, match="Another process is training"):
                api.train(recipe_file, [LONG], nproc=1)
        finally:
            process.send_signal(number)
        output, errors = process.communicate(timeout=60)
    result = json.loads(output)
    assert (process.returncode, result["reason"], result["step"]) == (0, "signal", saved_steps(run)[-1])
    assert errors.count("Starting") == 1 and "\x1b" not in errors and "tokens/s" in errors
    assert errors.count("Asked to stop") == 1
    onward = {"overrides": {"train.steps": 100000}, "stop_at": result["step"] + 2}
    assert bits(train(**onward)) == bits(train("whole", **onward))


@pytest.mark.parametrize("victim", ["launcher", "rank"])
def test_no_process_outlives_a_killed_one_and_all_listen_on_loopback(recipe_file, victim):
    run = RunFolder(recipe_file.with_name("run"))
    with start_ostro("train", recipe_file, LONG, "--nproc", 2) as process:
        try:
            wait_until(lambda: has_reached(run, 1))
            workers = psutil.Process(process.pid).children()
            addresses = {each.laddr.ip for worker in workers for each in worker.net_connections()}
            (process if victim == "launcher" else workers[1]).kill()
            errors = process.communicate(timeout=30)[1]  # returns once every rank has closed its standard error
        finally:
            process.kill()
    assert len(workers) == 2 and addresses and addresses <= {"127.0.0.1", "::1"}
    wait_until(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in workers), 10)
    if victim == "rank":
        assert process.returncode == 1 and errors.count("was ended by SIGKILL") == 1 and "Traceback" not in errors


def check_own_folders(world, base):
    ranks.SHARING_TIMEOUT = 0.2
    (base / str(world.rank)).mkdir()
    ranks.check_shared(base / str(world.rank), world)


def test_a_folder_that_ranks_do_not_share_is_found_out(tmp_path):
    with pytest.raises(InputError, match=r"Rank\(s\) 1 cannot see"):
        on_ranks(2, check_own_folders, tmp_path)


@pytest.fixture
def on_two_hosts(tmp_path):
    """Run `ostro` under torchrun in two network namespaces, with one rank and two. Returns how each host ended."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    hosts = [f"ostro{uuid.uuid4().hex[:6]}" for _ in range(2)]

    def ip(*words):
        subprocess.run(["ip", *words], check=True)

    def run(*arguments, masters=("10.77.0.1", "10.77.0.1"), interface=""):
        processes = []
        for number, host in enumerate(hosts):
            command = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += [f"--node-rank={number}", f"--nproc-per-node={number + 1}", f"--master-addr={masters[number]}"]
            command += ["-m", "ostro", *map(str, arguments)]
            own = {"GLOO_SOCKET_IFNAME": interface, "OSTRO_CACHE": str(tmp_path / host)}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            processes.append(stack.enter_context(subprocess.Popen(command, env=os.environ | own, **pipes)))
            stack.callback(processes[-1].terminate)
        outputs = [process.communicate(timeout=300) for process in processes]
        return [subprocess.CompletedProcess(p.args, p.returncode, *output) for p, output in zip(processes, outputs)]

    with ExitStack() as stack:
        for host in hosts:
            ip("netns", "add", host)
            stack.callback(ip, "netns", "delete", host)
        ip("link", "add", "wire", "netns", hosts[0], "type", "veth", "peer", "wire", "netns", hosts[1])
        for number, host in enumerate(hosts):
            ip("-n", host, "address", "add", f"10.77.0.{number + 1}/24", "dev", "wire")
            for interface in ("lo", "wire"):
                ip("-n", host, "link", "set", interface, "up")
        yield run


@pytest.mark.slow
def test_two_hosts_find_their_interface_and_train_to_the_same_bits(on_two_hosts, recipe_file, train, tmp_path):
    ended = on_two_hosts("train", recipe_file, "parallel.shard=full")
    assert [host.returncode for host in ended] == [0, 0], [host.stderr for host in ended]
    run = RunFolder(tmp_path / "run")
    assert bits(run) == bits(train("alone")) and events(run, "start")[0]["processes"] == 3


@pytest.mark.slow
def test_the_doctor_passes_on_two_hosts_whose_master_knows_itself_as_loopback(on_two_hosts, recipe_file):
    ended = on_two_hosts("doctor", recipe_file, "--json", masters=("127.0.0.1", "10.77.0.1"))
    assert [host.returncode for host in ended] == [0, 0], [host.stderr for host in ended]
    checks = {check["name"]: check for check in json.loads(ended[0].stdout)["checks"]}
    assert checks["rank count"]["status"] == checks["all-to-all"]["status"] == "passed" and not ended[1].stdout
    assert "2 ranks in place of 3" in checks["rank count"]["measured"]


@pytest.mark.slow
def test_a_users_own_interface_wins_and_is_named_when_it_leads_nowhere(on_two_hosts, recipe_file):
    ended = on_two_hosts("train", recipe_file, interface="lo")
    errors = "".join(host.stderr for host in ended)
    assert [host.returncode for host in ended] == [1, 1]
    assert "over the interface lo" in errors and "set GLOO_SOCKET_IFNAME" in errors and "wire" in errors


def test_the_interface_that_leads_to_an_address_is_found():
    assert interface_of(source_address("127.0.0.1")) == LOOPBACK_ONLY["GLOO_SOCKET_IFNAME"]
    assert interface_of("192.0.2.1") is None


@pytest.mark.slow
def test_a_few_faults_lose_nothing(tmp_path):
    from validation.soak import soak

    assert "both runs end on" in soak(tmp_path, faults=8, seed=1)


def test_ctrl_c_saves_and_then_stops_a_script(recipe_file, monkeypatch):
    monkeypatch.setattr("ostro.train.monitors.Recorder._note_epochs", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(api.Interrupted) as caught:
        api.train(recipe_file, nproc=1)
    assert saved_steps(RunFolder(caught.value.result)) == [0, 1]
    monkeypatch.undo()
    result = api.train(recipe_file, nproc=1)
    assert result.finished and api.generate(api.load(result), "the") == api.generate(result, "the")
