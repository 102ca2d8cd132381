"""What a rank holds and does must not grow with the number of ranks, and a fault must be put down to the right one."""

import os
import resource
import subprocess
import sys
import threading
import time
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist

from ostro import api
from ostro.errors import Unavailable
from ostro.progress import activity
from ostro.runs.events import Device
from ostro.runtime.watchdog import Watchdog, beating
from ostro.runtime.worker import BEGAN
from ostro.setup.ranks import check_machines
from ostro.tools.train import MISTAKE_FILE, sound_ranks, train_as_rank
from tests.ranks import on_ranks, train_on
from tests.support import RunFolder, bits, events, free_port


def sockets_and_largest_exchange(world, recipe, overrides):
    sizes, exchange = [0], dist.all_to_all_single
    world.any(True)
    sockets = sum(each.status == "ESTABLISHED" for each in psutil.Process().net_connections())

    def counted(received, sent, *others, **options):
        sizes.append(sent.numel())
        return exchange(received, sent, *others, **options)

    with patch.object(dist, "all_to_all_single", counted):
        train_as_rank(world, recipe, overrides)
    return sockets, max(sizes)


@pytest.mark.slow
def test_muons_buffers_do_not_grow_with_the_copies_nor_sockets_with_the_ranks(tiny, tmp_path):
    settings = {"optim.name": "muon", "parallel.reduce": "exact", "parallel.shard": "full", "train.steps": 2}
    found = {}
    for ranks in (2, 8):
        layout = {"parallel.replicas": ranks // 2, "run_dir": str(tmp_path / str(ranks))}
        found[ranks] = on_ranks(ranks, sockets_and_largest_exchange, tiny, settings | layout)
    assert bits(RunFolder(tmp_path / "8")) == bits(RunFolder(tmp_path / "2"))
    assert max(size for _, size in found[8]) <= max(size for _, size in found[2])
    assert max(sockets for sockets, _ in found[8]) <= 4  # two rings


def hang_behind_calls_that_return_at_once(world, folder, culprit):
    found = []
    with beating(folder, world.rank, 0.02):
        activity.wait_for(None)
        activity.passes = 5 if world.rank == culprit else 1  # it is not the furthest behind
        world.barrier()
        work = None if world.rank == culprit else dist.all_reduce(torch.ones(1), async_op=True)
        named = threading.Event()
        with Watchdog(folder, 0.02).watching(lambda failure: (found.append(failure.rank), named.set())):
            named.wait(60)
        world.barrier()
        (work or dist.all_reduce(torch.ones(1), async_op=True)).wait()
    return found


def test_a_hang_is_put_down_to_the_rank_that_has_not_joined_a_collective(tmp_path):
    assert on_ranks(3, hang_behind_calls_that_return_at_once, tmp_path, 1) == [[1]] * 3


def test_a_node_that_lacks_a_gpu_is_named(tiny):
    recipe = api.load_recipe(tiny, {"runtime.device": "cuda"})
    check_machines(recipe, [("a", 8, 8), ("b", 8, 8)])
    with pytest.raises(Unavailable, match="b has 7 GPU"):
        check_machines(recipe, [("a", 8, 8), ("b", 7, 8)])


def test_a_faulty_card_is_known_by_its_uuid_and_costs_its_node(train, monkeypatch):
    run = train(stop_at=1)
    run.record_event("corruption", 1, decided=True, suspects=[{"host": "a", "local_rank": 0, "uuid": "bad"}])
    renamed = [Device("a", 0, "0"), Device("a", 1, "1"), Device("b", 0, "2"), Device("b", 1, "bad")]
    assert sound_ranks(run.recipe, renamed) == [0, 1] and sound_ranks(run.recipe, renamed[2:]) == [0]


def torchrun(*arguments, restarts=0, **environment):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--max-restarts={restarts}"]
    command += ["-m", "ostro", "train", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)


def test_a_server_that_is_away_is_no_mistake(tiny, tmp_path, cache):
    with pytest.raises(api.RunError, match="Cannot open") as caught:
        train_on(1, tiny, tmp_path / "run", {"data.train": f"http://127.0.0.1:{free_port()}/text.jsonl"})
    assert caught.value.exit_status == 1


@pytest.mark.slow
def test_only_a_mistake_leaves_the_file_that_ends_a_job(recipe_file, tmp_path):
    mark = {MISTAKE_FILE: str(tmp_path / "mistake")}
    assert torchrun(recipe_file, "data.train=none.txt", **mark).returncode and (tmp_path / "mistake").exists()
    assert torchrun(recipe_file, f"data.train=http://127.0.0.1:{free_port()}/text.jsonl", **mark).returncode
    assert not (tmp_path / "mistake").exists()


DIES_LATE = """
import os, time

@extend.callback("dies")
class Dies(extend.Callback):
    def on_step(self, step):
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(30)
            os._exit(9)
"""


@pytest.mark.slow
def test_a_restart_keeps_the_time_limit(recipe_file, plugin):
    assert BEGAN not in os.environ
    arguments = f"plugins={plugin(DIES_LATE)['plugins']}", "callbacks=[dies]", "runtime.time_limit_minutes=0.5"
    assert torchrun(recipe_file, *arguments, restarts=1).returncode == 0
    run = RunFolder(recipe_file.with_name("run"))
    assert len(events(run, "restart")) == 1 and events(run, "stop")[0]["reason"] == "time limit"


@pytest.mark.slow
def test_32_ranks_with_64_open_files_have_the_bits_of_one(recipe_file, train):
    settings = {"train.batch_size": 32, "train.micro_batch_size": 1, "train.steps": 3, "optim.name": "muon"}

    def limited():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    alone = train("alone", settings)
    for ranks in (4, 16, 32):
        run, began = RunFolder(recipe_file.with_name(str(ranks))), time.time()
        command = [sys.executable, "-m", "ostro", "train", recipe_file, f"--nproc={ranks}", f"run_dir={run.path}"]
        with subprocess.Popen(
            [*command, *map("{0[0]}={0[1]}".format, settings.items())], preexec_fn=limited
        ) as process:
            while process.poll() is None and not run.metrics.last():
                time.sleep(0.2)
            print(f"{ranks} ranks: {time.time() - began:.0f} s to the first step")
        assert process.returncode == 0 and bits(run) == bits(alone)
    assert len(list(run.checkpoints.all()[-1].path.glob("weights-*"))) <= 16
