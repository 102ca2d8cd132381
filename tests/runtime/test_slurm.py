import re
import shlex
import subprocess
import time
from pathlib import Path

import pytest

from ostro import api
from ostro.api import InputError
from ostro.api.requeueing import obstacle_to_requeue
from tests.slurm import cluster, job_state, slurm
from tests.support import RunFolder, bits, events, wait_until

LOOPBACK = ["export GLOO_SOCKET_IFNAME=lo PET_LOCAL_ADDR=127.0.0.1"]
PACED = """
import os, pathlib, time

@extend.callback("paced")
class Paced(extend.Callback):
    '''Keeps the first two jobs busy, in steps and then in an evaluation, until their time is up.'''

    def on_step(self, step):
        if os.environ.get("SLURM_RESTART_COUNT", "0") == "0" and "SLURM_JOB_ID" in os.environ:
            time.sleep(2)

    def on_evaluation(self, result):
        if os.environ.get("SLURM_RESTART_COUNT") == "1":
            time.sleep(600)

@extend.callback("troubled")
class Troubled(extend.Callback):
    '''The first job's launches fail, and the second job waits for a signal.'''

    def on_step(self, step):
        job = os.environ.get("SLURM_RESTART_COUNT", "0") if "SLURM_JOB_ID" in os.environ else None
        if job == "0":
            os._exit(9)
        time.sleep(1 if job == "1" else 0)
"""


def frozen_recipe(job):
    return shlex.split(re.search(r"--trust-code -- (.*) &", Path(job.script).read_text())[1])[0]


def test_the_script_asks_for_whole_nodes_and_leaves_time_to_save(recipe_file):
    job = api.launch_slurm(recipe_file, ["runtime.device=auto"], nproc=1, time="2-00:00:00", setup=["module load cuda"])
    script, recipe = Path(job.script).read_text(), api.load_recipe(frozen_recipe(job))
    assert (recipe.runtime.time_limit_minutes, recipe.runtime.device) == (2870, "cuda")
    for line in ("#SBATCH --mem=0", f"#SBATCH --output={recipe.run_dir}/logs/slurm-%j.out", "module load cuda"):
        assert f"\n{line}\n" in script
    subprocess.run(["bash", "-n", job.script], check=True)
    for options in (["--comment=a\nb"], ["--time=5"]):
        with pytest.raises(InputError, match=r"one line|has to know the time"):
            api.launch_slurm(recipe_file, sbatch=options)


def test_a_job_keeps_the_recipe_and_the_code_that_it_was_given(recipe_file, plugin, train):
    overrides = plugin("extend.schedule('flat')(lambda step, steps: 0.5)") | {"optim.schedule": "flat"}
    overrides |= {"optim.betas": [0.8, 0.9]}
    wanted, job = bits(train("direct", overrides)), api.launch_slurm(recipe_file, overrides)
    recipe_file.write_text("train: {steps: 1}")
    plugin("extend.schedule('flat')(lambda step, steps: 1.0)")
    assert bits(RunFolder(api.train(frozen_recipe(job), nproc=1, trust_code=True).run_dir)) == wanted


def test_a_job_is_not_requeued_in_vain(train):
    run = train(stop_at=2)
    assert [bool(obstacle_to_requeue(run, "7", "failed")) for _ in range(4)] == [False, False, False, True]
    assert obstacle_to_requeue(run, "8", "failed") is None
    assert obstacle_to_requeue(train(stop_at=3), "7", "stopped") is None
    assert obstacle_to_requeue(train(), "7", "stopped") == "the run is finished"
    with pytest.raises(api.RunError):
        train("diverged", {"optim.lr": 1e30, "guard.enabled": False})
    assert "diverge" in obstacle_to_requeue(RunFolder(run.path.with_name("diverged")), "7", "failed")


def test_a_job_whose_gpus_would_idle_is_refused_with_the_size_to_set(tmp_path, corpus):
    overrides = {"run_dir": str(tmp_path / "run"), "data.train": str(corpus), "train.micro_batch_size": 16}
    with pytest.raises(InputError, match=r"96 of the 128 GPUs would idle.*train\.micro_batch_size=4 "):
        api.launch_slurm("gpt2-small", overrides, nodes=16)
    assert api.launch_slurm("gpt2-small", overrides | {"train.micro_batch_size": 4}, nodes=16).script


@pytest.fixture(scope="module")
def real_slurm():
    with cluster():
        yield


def await_end(job, run, patience):
    try:
        wait_until(lambda: time.sleep(1) or job_state(job.job_id) in ("COMPLETED", "FAILED", "TIMEOUT"), patience)
    finally:
        print((run.path / "logs" / f"slurm-{job.job_id}.out").read_text())  # shown if the test fails
    return job_state(job.job_id)


@pytest.mark.slow
@pytest.mark.usefixtures("real_slurm")
def test_a_job_passes_its_time_limit_twice_and_ends_on_the_unbroken_bits(recipe_file, plugin, train, monkeypatch):
    monkeypatch.chdir(recipe_file.parent)
    run = RunFolder(recipe_file.with_name("it's 100% $(touch planted) a run"))
    overrides = plugin(PACED) | {"callbacks": ["paced"], "train.steps": 40, "eval.every": 30}
    overrides |= {"runtime.time_limit_minutes": 0.5}  # a margin that holds on a busy machine
    options = {"nproc": 2, "time": "1", "setup": LOOPBACK, "sbatch": ["--comment=a b"], "submit": True}
    job = api.launch_slurm(recipe_file, overrides | {"run_dir": str(run.path)}, **options)
    assert await_end(job, run, 280) == "COMPLETED"
    assert [event["outcome"] for event in events(run, "requeue")] == ["stopped", "overrun"]
    assert events(run, "stop")[0]["reason"] == "time limit" and not Path("planted").exists()
    assert events(run, "start")[-1]["step"] == 30  # which was saved before its evaluation
    whole = train("whole", overrides | {"runtime.time_limit_minutes": None})
    assert bits(run) == bits(whole) and list(run.evals) == list(whole.evals)


@pytest.mark.slow
@pytest.mark.usefixtures("real_slurm")
def test_a_failure_and_sigusr1_requeue_a_job(recipe_file, plugin, train):
    run, overrides = RunFolder(recipe_file.with_name("run")), plugin(PACED) | {"callbacks": ["troubled"]}
    overrides |= {"train.steps": 40}
    job = api.launch_slurm(recipe_file, overrides, nproc=1, time="10", setup=LOOPBACK, restarts=1, submit=True)
    wait_until(lambda: run.last_step() > 0, 150)
    slurm("scancel", "--full", "--signal=USR1", job.job_id)
    assert await_end(job, run, 100) == "COMPLETED"
    assert [event["outcome"] for event in events(run, "requeue")] == ["failed", "stopped"]
    assert len(events(run, "restart")) == 1 and events(run, "stop")[0]["reason"] == "signal"
    assert bits(run) == bits(train("whole", overrides))


@pytest.mark.slow
@pytest.mark.usefixtures("real_slurm")
def test_a_mistake_ends_a_job(recipe_file, caplog):
    run = RunFolder(recipe_file.with_name("run"))
    job = api.launch_slurm(recipe_file, {"data.train": "é: no.txt"}, nproc=1, setup=LOOPBACK, restarts=1, submit=True)
    assert "No data file matches" in caplog.text
    assert await_end(job, run, 100) == "FAILED" and not events(run, "requeue")
