import csv
import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from ostro import api
from ostro.api import InputError
from ostro.cli.main import _recipes_and_grid
from ostro.config.yaml_text import dump_yaml
from ostro.model import cost
from ostro.ops.plan import Hardware
from ostro.runtime import machine
from ostro.tools.ranking import SweptRun, ranked
from ostro.tools.scaling import points_of_runs, points_of_table
from ostro.tools.sweep import describe, sharing
from tests.report.test_report import HOSTILE, data_of, in_browser
from tests.slurm import cluster, slurm
from tests.support import RunFolder, bits, documents, events, wait_until, write_jsonl
from tests.train.test_guard import UNSTABLE


def made_up(losses, key="optim.lr"):
    """From each value's losses, seed by seed. None is a run that failed."""
    runs = [
        SweptRun({key: value, "seed": str(seed)}, "run", "failed", 1)
        if loss is None
        else SweptRun({key: value, "seed": str(seed)}, "run", "finished", 1, 1, 1, loss, {"v": loss}, scored={"v": "a"})
        for value, each in losses.items()
        for seed, loss in enumerate(each)
    ]
    return ranked("folder", runs, True)


def test_pairing_finds_a_difference_that_the_seeds_spread_hides():
    draw = np.random.default_rng(0)
    best = 3 + draw.normal(0, 0.1, 5)
    other = best + 0.02 + draw.normal(0, 0.003, 5)
    result = made_up({"1": list(other), "2": list(best)})
    difference = result.groups[1].differences["v"]
    assert difference.interval == pytest.approx(tuple(stats.ttest_rel(other, best).confidence_interval()))
    assert difference.is_clear and stats.ttest_ind(other, best).pvalue > 0.05
    assert not any("do not tell" in note for note in result.notes)
    unpaired = made_up({"1": list(other[::-1]), "2": list(best)})
    assert "These seeds do not tell it from: optim.lr=1." in unpaired.notes


def test_the_interval_holds_the_true_difference_19_times_in_20():
    draw, hits = np.random.default_rng(0), 0
    for _ in range(1000):
        best = 3 + draw.normal(0, 0.1, 3)
        low, high = made_up({"1": best, "2": best + draw.normal(0.5, 0.02, 3)}).groups[1].differences["v"].interval
        hits += low < 0.5 < high
    assert 930 <= hits <= 970


@pytest.mark.parametrize(
    ("losses", "edges"),
    [
        ({"1e-3": [3.0], "3e-3": [2.0], "1e-2": [2.5]}, {}),
        ({"1e-2": [2.0], "1e-3": [3.0], "3e-3": [2.5]}, {"optim.lr": "highest"}),
        ({"3e-3": [2.5], "1e-3": [2.0], "1e-2": [3.0]}, {"optim.lr": "lowest"}),
        ({"1e-3": [3.0], "3e-3": [2.0], "1e-2": [None]}, {}),
        ({"0": [2.0], "0.1": [3.0]}, {}),
        ({"gelu": [2.0], "relu": [3.0]}, {}),
    ],
)
def test_the_grids_edge(losses, edges):
    result = made_up(losses)
    assert result.edges == edges and any("edge" in note for note in result.notes) == bool(edges)


def test_the_one_seed_that_survived_does_not_win():
    result = made_up({"1": [3.0, 3.1, 3.2], "2": [None, 2.0, None]})
    assert result.best == {"optim.lr": "1"} and result.groups[1].failures == 2
    assert result.groups[1].differences["v"].mean == pytest.approx(-1.1)
    assert "Better, but with fewer seeds that finished: optim.lr=2." in result.notes
    assert not any("do not tell" in note for note in result.notes)


@pytest.fixture(scope="module")
def swept(tiny, tmp_path_factory):
    """Two recipe files, of which one diverges, by two seeds, with two validation sets."""
    folder = tmp_path_factory.mktemp("sweep")
    second = {"path": str(write_jsonl(folder / "b.jsonl", documents(9, seed=2))), "name": HOSTILE}
    base = tiny | {"data": tiny["data"] | {"validation": [tiny["data"]["validation"], second]}, "probes": {"every": 0}}
    (folder / "calm.yaml").write_text(dump_yaml(base))
    wild = {"optim": {"schedule": [[0, 1], [12, 1], [13, 1e5], [14, 1]]}, "train": {"steps": 20}}
    wild["guard"] = {"anchor_every": 8, "patience": 2, "lookback": 1}
    (folder / "wild.yaml").write_text(dump_yaml({"extends": "calm.yaml", **wild}))
    return api.sweep([folder / "calm.yaml", folder / "wild.yaml"], ["seed=0,1", f"run_dir={folder / 'grid'}"], nproc=1)


def test_the_table_flags_rollbacks_and_has_every_validation_set(swept):
    assert [run.settings["recipe"] for run in swept.runs] == ["calm", "calm", "wild", "wild"]
    rows = list(csv.DictReader(Path(swept.folder, "sweep.csv").read_text().splitlines()))
    for run, row, line in zip(swept.runs, rows, list(describe(swept))[1:5], strict=True):
        folder = RunFolder(run.run_dir)
        assert run.rollbacks == len(events(folder, "rollback")) == int(row["rollbacks"])
        assert run.skips == sum("skipped" in each for each in folder.metrics) == int(row["skips"])
        assert ("rollback" in line and "skipped" in line) == (run.settings["recipe"] == "wild")
        assert run.validation == {each["name"]: each["loss"] for each in folder.evals if each["task"] == "validation"}
        assert len(run.validation) == 2 and all(f"{loss:.4f}" in line for loss in run.validation.values())
        assert float(row[f"validation ({HOSTILE})"]) == run.validation[HOSTILE]
    assert swept.groups[1].differences.keys() == {"validation", HOSTILE}
    assert api.sweep(swept.folder) == swept


def test_the_sweeps_report_plots_the_key_and_makes_bands_of_seeds(swept, tmp_path):
    page = Path(api.report(swept.folder, out=tmp_path))
    data = data_of(page)
    assert [(band["name"], band["runs"]) for band in data["bands"]] == [
        ("recipe=calm", [0, 1]),
        ("recipe=wild", [2, 3]),
    ]
    losses = np.array([[line["loss"] for line in RunFolder(run.run_dir).metrics] for run in swept.runs[:2]])
    band = data["bands"][0]["curves"]["loss"]
    assert np.array([band["low"], band["y"], band["high"]]) == pytest.approx(
        np.array([losses.min(0), losses.mean(0), losses.max(0)])
    )
    shown = in_browser(page, tmp_path)
    assert "validation, against recipe" in shown and "95% interval" in shown
    assert shown.count('class="legendtext"') == 2 * 3  # two bands, in the charts of training and of two sets
    assert "<img src=x" not in shown and "<b>bold" not in shown and "font-weight:bold" not in shown
    by_hand = data_of(Path(api.report(*(run.run_dir for run in swept.runs[:3]), out=tmp_path)))
    assert [band["runs"] for band in by_hand["bands"]] == [[0, 1], [2]] and by_hand["sweep"] is None


def test_a_run_whose_rate_was_lowered_has_failed(tiny, tmp_path):
    unstable = tiny | {key: value for key, value in UNSTABLE.items() if "." not in key}
    grid = ["train.steps=90", "train.micro_batch_size=10", "optim.lr=1e-4,3", f"run_dir={tmp_path / 'grid'}"]
    result = api.sweep(unstable, grid, nproc=1)
    lowered = RunFolder(result.runs[1].run_dir)
    assert lowered.status() == "finish" and "learning rate times 0.002" in result.runs[1].error
    assert result.best == {"optim.lr": "1e-4"} and not points_of_runs([lowered], non_embedding=False)


def test_a_key_may_be_idle_at_some_points_of_a_grid(tiny, tmp_path):
    grid = [f"run_dir={tmp_path / 'grid'}", "train.steps=1", "model.balance_weight=0.02", "optim.muon_rms=0.3"]
    result = api.sweep(tiny, [*grid, "model.mlp_bias=false", "model.experts=0,4", "optim.name=adamw,muon"], nproc=1)
    recipes = [RunFolder(run.run_dir).recipe for run in result.runs]
    assert [(each.model.balance_weight == 0.02, each.optim.muon_rms) for each in recipes] == [
        (mixture, rms) for mixture in (False, True) for rms in (0.2, 0.3)
    ]
    sizes = [point.parameters for point in points_of_table(tmp_path / "grid/sweep.csv")]
    assert sizes == [cost.active_parameters(each.model) for each in recipes] != [run.parameters for run in result.runs]
    with pytest.raises(InputError, match="muon_rms"):
        api.sweep(tiny, [*grid, "model.experts=0,4"], nproc=1)


def test_runs_that_cannot_be_ranked_are_named_before_any_is_trained(tiny, tmp_path, caplog):
    caplog.set_level("INFO", "ostro")
    grid = ["train.steps=1", "data.seq_len=8,16"]
    sampled = api.sweep(tiny, [*grid, "eval.max_tokens=32", f"run_dir={tmp_path / 'sampled'}"], nproc=1)
    assert not sampled.best and "not be ranked" in caplog.text
    caplog.clear()
    grid.append("eval.max_tokens=1e6")
    assert api.sweep(tiny, [*grid, f"run_dir={tmp_path / 'a'}"], nproc=1).best and "not be ranked" not in caplog.text
    caplog.clear()
    assert not api.sweep(tiny, ["train.steps=1", "eval.max_tokens=32,64", f"run_dir={tmp_path / 'b'}"], nproc=1).best
    assert caplog.text.index("will not be ranked") < caplog.text.index("Run 1 of 2")
    with pytest.raises(InputError, match="2 different validation texts"):
        api.scaling(tmp_path / "b/sweep.csv")


def test_a_finished_run_of_another_recipe_is_not_passed_off_as_this_ones(tiny, tmp_path):
    grid = [f"run_dir={tmp_path / 'grid'}", "train.steps=1", "seed=0,1"]
    first = api.sweep(tiny, grid, nproc=1)
    with pytest.raises(InputError, match=r"(?s)nothing is trained.*optim\.lr"):
        api.sweep(tiny, [*grid[:2], "seed=2,0", "optim.lr=0.1"], nproc=1)
    assert api.sweep(tmp_path / "grid") == api.sweep(tiny, grid, nproc=1) == first
    (tmp_path / "grid/sweep.json").unlink()
    assert api.sweep(tmp_path / "grid") == api.sweep(tiny, grid, nproc=1) == first
    shutil.rmtree(first.runs[1].run_dir)
    standing = api.sweep(tmp_path / "grid")
    assert [run.state for run in standing.runs] == ["finished", "waiting"] and not standing.finished


def test_losses_on_other_text_are_not_ranked(tiny, tmp_path):
    other = write_jsonl(tmp_path / "validation.jsonl", documents(5, seed=3))
    grid = [f"run_dir={tmp_path / 'grid'}", "train.steps=1", f"data.validation={tiny['data']['validation']},{other}"]
    result = api.sweep(tiny, grid, nproc=1)
    assert result.best is None and "not compared" in result.notes[0] and all(run.loss for run in result.runs)


def test_recipes_are_told_from_keys(recipe_file):
    arguments = ["b.yaml", "runs/lr=1", "seed=0,1", "data.train=a/b"]
    assert _recipes_and_grid("a", arguments) == (["a", "b.yaml", "runs/lr=1"], arguments[2:])
    for recipes, grid, words in [
        (f"{recipe_file},{recipe_file}", [], "named twice"),
        (recipe_file, ["recipe=a,b"], "one after another"),
        ([recipe_file, "nowhere.yaml"], [], "no recipe at"),
    ]:
        with pytest.raises(InputError, match=words):
            api.sweep(recipes, grid)


@pytest.mark.parametrize(
    ("overrides", "runs", "nproc", "jobs", "expected"),
    [
        ({}, 12, None, None, (8, 1)),
        ({}, 3, None, None, (3, 2)),
        ({}, 12, 2, None, None),
        ({}, 12, None, 2, (2, 4)),
        ({"parallel.tensor": 2}, 12, None, None, (4, 2)),
        ({"model": {"layers": 32, "width": 4096, "heads": 32}}, 12, None, None, (2, 4)),
        ({"model": {"layers": 80, "width": 8192, "heads": 64}}, 12, None, None, None),
    ],
)
def test_runs_share_eight_gpus_as_their_memory_allows(tiny, monkeypatch, overrides, runs, nproc, jobs, expected):
    monkeypatch.setattr(machine, "gpus", lambda: 8)
    monkeypatch.setattr(machine, "memory", lambda _: 80 * 2**30)
    monkeypatch.setattr(sharing, "local_hardware", lambda _: Hardware("cuda", 80 * 2**30))
    recipes = [api.load_recipe(tiny, {"runtime.device": "cuda"} | overrides)] * runs
    found = sharing.share_out(recipes, nproc, jobs)
    assert (found and (found.jobs, *set(found.processes))) == expected
    if found:
        taken = [rank for job in range(found.jobs) for rank in found.local_ranks(job, job)]
        assert len(set(taken)) == len(taken) and max(taken) < 8
    with pytest.raises(InputError, match="GPUs, and there are 8"):
        sharing.share_out(recipes, 8, 2)


MEETING = """
import os, pathlib, time

@extend.callback("meeting")
class Meeting(extend.Callback):
    '''No run gets past its second step before two have reached it, and the test has let them.'''

    def on_step(self, step):
        if step.step == 2 and (place := os.environ.get("MEETING")):
            pathlib.Path(place, f"here-{os.getpid()}").touch()
            while not pathlib.Path(place, "go").exists():
                time.sleep(0.05)
"""


def two_have_met(folder):
    return len(list(folder.glob("here-*"))) >= 2


@pytest.mark.slow
def test_runs_side_by_side_stop_together_and_end_on_their_own_bits(tiny, train, plugin, tmp_path, monkeypatch, caplog):
    recipe = tiny | plugin(MEETING) | {"callbacks": ["meeting"]}
    grid = [f"run_dir={tmp_path / 'grid'}", "optim.lr=3e-3,1e-2,1e6"]
    monkeypatch.setenv("MEETING", str(tmp_path))
    monkeypatch.setattr(machine, "cores", lambda: 2)
    caplog.set_level("INFO", "ostro")

    def interrupt():
        wait_until(lambda: two_have_met(tmp_path))
        os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: caplog.text.count("Asked to stop") >= 2)
        (tmp_path / "go").touch()

    threading.Thread(target=interrupt, daemon=True).start()
    stopped = api.sweep(recipe, grid)
    assert [run.state for run in stopped.runs] == ["stopped"] * 2 and not stopped.finished
    assert "[optim.lr=1e-2] " in caplog.text
    result = api.sweep(recipe, grid)
    assert [run.state for run in result.runs] == ["finished", "finished", "failed"] and result.finished
    for run in result.runs[:2]:
        folder = RunFolder(run.run_dir)
        assert bits(folder) == bits(train(f"alone{run.settings['optim.lr']}", run.settings))
        assert "optim.lr=1e6" not in "".join(path.read_text() for path in folder.path.glob("logs/*"))
    assert result.runs[0].loss != result.runs[1].loss


@pytest.mark.slow
def test_a_slurm_array_runs_side_by_side_and_requeues_one_task_alone(recipe_file, train, plugin, tmp_path):
    folder = tmp_path / "it's 100% $(touch planted)"
    grid = [f"run_dir={folder}", f"plugins=[{plugin(MEETING)['plugins'][0]}]", "callbacks=[meeting]", "seed=0,1"]
    setup = [f"export GLOO_SOCKET_IFNAME=lo PET_LOCAL_ADDR=127.0.0.1 MEETING={tmp_path}"]
    with cluster():
        job = api.launch_slurm(recipe_file, grid, nproc=1, time="10", setup=setup, sweep=True, submit=True)
        wait_until(lambda: two_have_met(tmp_path), 150)
        assert [run.state for run in api.sweep(folder).runs] == ["running"] * 2
        slurm("scancel", "--full", "--signal=USR1", f"{job.job_id}_1")  # which has the array's own id
        wait_until(lambda: "Asked to stop" in (folder / f"logs/slurm-{job.job_id}_1.out").read_text())
        (tmp_path / "go").touch()
        wait_until(lambda: api.sweep(folder).finished and not slurm("squeue", "--noheader"), 150)
    runs = list(map(RunFolder, job.runs))
    assert [(len(events(run, "start")), len(events(run, "requeue"))) for run in runs] == [(1, 0), (2, 1)]
    assert [bits(run) for run in runs] == [bits(train(f"alone{seed}", {"seed": seed})) for seed in (0, 1)]
    assert api.sweep(folder).groups[0].seeds == 2 and not Path("planted").exists()


def test_an_arrays_script(recipe_file, tmp_path):
    grid = [f"run_dir={tmp_path / 'grid'}", "seed=0,1,2", "runtime.device=auto"]
    script = Path(api.launch_slurm(recipe_file, grid, nproc=2, sweep=True, jobs=2).script).read_text()
    assert all(f"#SBATCH --{option}\n" in script for option in ("array=0-2%2", "gpus-per-node=2", "cpus-per-task=2"))
    assert "--exclusive" not in script
    (tmp_path / "grid/failures/seed=1").touch()  # as a task that is refused leaves it
    assert [run.state for run in api.sweep(tmp_path / "grid").runs] == ["waiting", "failed", "waiting"]
    with pytest.raises(InputError, match="same resources"):
        api.launch_slurm(recipe_file, ["runtime.device=cpu,cuda"], sweep=True)
