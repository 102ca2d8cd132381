"""The whole command, with real sources of drift as controls."""

import json
import signal
import subprocess
import sys

import pytest

from ostro import api
from ostro.cli.main import main
from ostro.probes.statistics import STATISTICS
from ostro.tools.doctor import examination
from ostro.tools.doctor.checks import DoctorPlan, check_run, outside_promise
from tests.ranks import Trainer
from tests.support import start_ostro, wait_until

ONE_PROCESS = {"parallel.reduce": "native"}  # outside the promise, so no other ranks are started
BITS = ("repeat", "resume", "rank count")

NOISY_PLUGIN = """
import random
from ostro.probes.statistics import Sum, statistic

@statistic("noisy")
def noisy(values):
    values.mul_(1 + random.SystemRandom().random() / 100)
    return {"sum": Sum(values.sum())}
"""
ODD_RANK_PLUGIN = """
import os, torch

def nudge(module, inputs, output):  # at the model's width, so that a launch's own check of its ranks passes
    return output * (1 + 2**-20) if isinstance(module, torch.nn.Linear) and module.out_features == 16 else None

if os.environ.get("LOCAL_RANK") == "{rank}" and not hasattr(torch, "nudged"):
    torch.nudged = torch.nn.modules.module.register_module_forward_hook(nudge)
"""


@pytest.fixture(autouse=True)
def _brief_matmuls(monkeypatch):
    monkeypatch.setattr(examination, "MATMUL_SECONDS", 0)
    monkeypatch.setitem(examination.MATMUL_SIZE, "cpu", 64)


def by_name(diagnosis):
    return {check.name: check for check in diagnosis.checks}


def statuses(diagnosis):
    return [by_name(diagnosis)[name].status for name in BITS]


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as caught:
        main(["doctor", *map(str, arguments)])
    return caught.value.code, *capsys.readouterr()


def test_the_builtin_model_passes_and_leaves_nothing(capsys, tmp_path):
    small = "model.width=16", "data.seq_len=16", "runtime.threads=1", "runtime.device=cpu"
    status, output, errors = command(capsys, f"run_dir={tmp_path}/runs/a", *small, "--nproc", 1, "--json")
    result = json.loads(output)
    checks = {check["name"]: check for check in result["checks"]}
    assert (status, result["passed"]) == (0, True), errors
    assert [(checks[name]["status"], checks[name]["figures"]["steps_compared"]) for name in BITS] == [("passed", 6)] * 3
    assert "2 ranks in place of 1" in checks["rank count"]["measured"] and checks["all-reduce"]["status"] == "skipped"
    assert all({"name", "status", "measured", "advice"} <= check.keys() for check in checks.values())
    assert not files_in(tmp_path)


def test_a_recipe_is_tried_on_its_own_schedule_and_its_run_is_left_alone(train, tmp_path):
    run = train(overrides=ONE_PROCESS | {"train.steps": 50}, stop_at=8)
    fingerprints, before = [line["fingerprint"] for line in run.metrics], files_in(tmp_path)
    unwanted = {"trackers.wandb.project": "none", "eval.tasks": ["lambada"], "runtime.time_limit_minutes": 1e-6}
    diagnosis = api.doctor(run.path, unwanted, nproc=1)
    assert diagnosis.passed and statuses(diagnosis) == ["passed", "passed", "skipped"]
    assert by_name(diagnosis)["resume"].figures["fingerprint"] == fingerprints[5]
    assert "parallel.reduce=native" in by_name(diagnosis)["rank count"].measured
    assert files_in(tmp_path) == before


@pytest.mark.slow
def test_a_fork_is_tried_from_its_parents_step(train, tmp_path):
    run = train(overrides=ONE_PROCESS | {"train.steps": 50}, stop_at=8)
    before = files_in(tmp_path)
    fork = api.doctor({"fork": {"from": run.path}, "run_dir": tmp_path / "fork"}, nproc=1)
    assert fork.passed and "at step 11 has the same bits at steps 9 to 14" in by_name(fork)["resume"].measured
    assert files_in(tmp_path) == before


def test_a_plugin_that_perturbs_the_run_is_caught_and_named(capsys, recipe_file, tmp_path, monkeypatch):
    monkeypatch.setitem(STATISTICS, "noisy", None)  # so that the plug-in's entry goes after the test
    monkeypatch.delitem(STATISTICS, "noisy")
    (plugin := tmp_path / "noisy.py").write_text(NOISY_PLUGIN)
    probes = f"probes.plugins=[{plugin}]", "probes.parameters={'**': [noisy]}"
    status, output, errors = command(capsys, recipe_file, *probes, "parallel.reduce=native", "--nproc", 1)
    assert status == 1 and "FAILED. To mend: repeat, resume." in output, errors
    assert "parts from the first at step" in output and str(plugin) in output


@pytest.mark.slow
def test_a_rank_that_computes_differently_fails_only_the_rank_count(recipe_file, tmp_path):
    (plugin := tmp_path / "odd.py").write_text(ODD_RANK_PLUGIN.format(rank=1))
    diagnosis = api.doctor(recipe_file, {"probes.plugins": [plugin]}, nproc=1)
    assert not diagnosis.passed and statuses(diagnosis) == ["passed", "passed", "failed"]
    assert by_name(diagnosis)["rank count"].figures["first_differing_step"] == 1


def test_a_resume_that_loses_the_optimizers_state_fails_only_the_resume(recipe_file, monkeypatch):
    restore = Trainer.restore
    monkeypatch.setattr(Trainer, "restore", lambda self, state, weights, *_: restore(self, state, weights, None))
    diagnosis = api.doctor(recipe_file, ONE_PROCESS, nproc=1)
    assert not diagnosis.passed and statuses(diagnosis) == ["passed", "failed", "skipped"]
    assert by_name(diagnosis)["resume"].figures["first_differing_step"] == 4


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"optim.lr": 0}, ["failed", "failed"]),
        pytest.param({"guard.skip_steps": [[1, 3]]}, ["passed", "failed"], marks=pytest.mark.slow),
        pytest.param({"train.steps": 1, "optim.warmup_steps": 0}, ["passed", "skipped"], marks=pytest.mark.slow),
    ],
)
def test_a_check_with_nothing_to_compare_does_not_pass(recipe_file, overrides, expected):
    assert statuses(api.doctor(recipe_file, ONE_PROCESS | overrides, nproc=1))[:2] == expected


def test_a_run_that_was_not_launched_as_planned_does_not_pass(train, tmp_path):
    for name, stop_at in (("reference", 2), ("repeat", 1), ("resume", 2), ("rank count", 2)):
        run = train(name, stop_at=stop_at)
    trial = DoctorPlan(str(tmp_path), run.recipe.plain(), first_step=0, last_step=2, ranks=1)
    assert [check_run(trial, name).status for name in BITS] == ["failed"] * 3


@pytest.mark.parametrize("setting", ["tensor=2", "pipeline=2", "replicas=2", "reduce=native"])
def test_layouts_outside_the_promise_are_named(tiny, setting):
    assert outside_promise(api.load_recipe(tiny, [f"parallel.{setting}"]).parallel) == f"parallel.{setting}"
    assert outside_promise(api.load_recipe(tiny, ["parallel.shard=full"]).parallel) is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["optim.lrr=1"], "Did you mean optim.lr?"),
        (["data.train=missing.txt"], "No data file matches"),
        (["parallel.tensor=2", "--nproc", 3], "must divide the 3 process(es)"),
        (["run_dir={recipe}/run"], "Set run_dir"),
    ],
)
def test_bad_input_is_told_and_leaves_nothing(capsys, recipe_file, tmp_path, arguments, words):
    status, _, errors = command(capsys, recipe_file, *(str(each).format(recipe=recipe_file) for each in arguments))
    assert status == 2 and words in errors and list(files_in(tmp_path)) == [recipe_file]


def torchrun(ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    line = [*launcher, f"--nproc-per-node={ranks}", "-m", "ostro", "doctor", *map(str, arguments), "--json"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=600)
    assert done.stdout, done.stderr
    return done.returncode, {check["name"]: check for check in json.loads(done.stdout)["checks"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "overrides", "rank_count"),
    [
        (1, [], "passed"),
        (2, ["parallel.offload=true"], "passed"),
        (3, ["parallel.shard=full", "optim.name=muon"], "passed"),
        (2, ["parallel.tensor=2"], "skipped"),
    ],
)
def test_under_torchrun(recipe_file, tmp_path, ranks, overrides, rank_count):
    status, checks = torchrun(ranks, recipe_file, *overrides)
    assert status == 0 and [checks[name]["status"] for name in BITS] == ["passed", "passed", rank_count]
    assert list(files_in(tmp_path)) == [recipe_file]


@pytest.mark.slow
def test_under_torchrun_a_failure_is_printed_before_the_ranks_end(recipe_file, tmp_path):
    (plugin := tmp_path / "odd.py").write_text(ODD_RANK_PLUGIN.format(rank=2))
    status, checks = torchrun(3, recipe_file, f"probes.plugins=[{plugin}]")
    assert status == 1 and [checks[name]["status"] for name in BITS] == ["passed", "passed", "failed"]


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["draft", "repeat"])
def test_a_doctor_that_is_stopped_does_not_pass_and_leaves_nothing(recipe_file, tmp_path, stage):
    with start_ostro("doctor", recipe_file, "--nproc", 2) as process:
        try:
            wait_until(lambda: any(tmp_path.glob(f".ostro-doctor-*/{stage}")))
        finally:
            process.send_signal(signal.SIGTERM)
        output, errors = process.communicate(timeout=120)
    assert process.returncode and "Passed" not in output and "Traceback" not in errors
    assert list(files_in(tmp_path)) == [recipe_file]
