import signal

import numpy as np
import pytest

from ostro import api
from ostro.api import InputError
from ostro.tools.scaling import points_of_runs
from tests.report.test_report import in_browser
from tests.support import RunFolder, bits

GRID = [(size, tokens) for size in np.geomspace(1e7, 1e10, 9) for tokens in np.geomspace(1e9, 1e12, 9)]


@pytest.fixture
def few_resamples(monkeypatch):
    """Points that hardly pin a law down are slow to fit."""
    monkeypatch.setattr("ostro.tools.scaling.RESAMPLES", 12)


def law(size, tokens):
    return 1.7 + 400 / size**0.34 + 1500 / tokens**0.3


def write_points(path, pairs, noise=0.002, layout="parameters,tokens,loss"):
    wobble = np.exp(np.random.default_rng(0).normal(0, noise, len(pairs)))
    rows = [layout[10].join(map(str, [*pair, law(*pair) * factor])) for pair, factor in zip(pairs, wobble)]
    path.write_text("\n".join([layout, *rows]))
    return path


def test_a_known_law_is_found_despite_an_outlier_with_its_best_size(tmp_path):
    table = write_points(tmp_path / "a.csv", GRID, layout="Parameters;Tokens;Loss")
    table.write_text("My runs\n\n" + table.read_text() + "\n1e8;1e10;9.0\n")
    fit = api.scaling(table, flops=1e21, out=tmp_path / "plot.html")
    assert (fit.E, fit.alpha, fit.beta) == pytest.approx((1.7, 0.34, 0.3), abs=0.02) and fit.reliable
    assert all(low < getattr(fit, name) < high for name, (low, high) in fit.intervals.items())
    best = min(np.geomspace(1e7, 1e11, 4000), key=lambda size: law(size, 1e21 / 6 / size))
    assert fit.best.parameters == pytest.approx(best, rel=0.05)
    assert "best size for" in in_browser(tmp_path / "plot.html", tmp_path)


@pytest.mark.parametrize(
    "pairs",
    [
        GRID[:5],
        GRID[:12],
        [(size, 20 * size) for size in np.geomspace(1e7, 1e10, 12)],
        [GRID[n] for n in (0, 12, 19, 70)] * 3,
    ],
    ids=["few", "two sizes", "one ratio", "seeds"],
)
def test_points_that_cannot_support_a_fit_are_refused(tmp_path, pairs):
    with pytest.raises(InputError, match="cannot support a fit"):
        api.scaling(write_points(tmp_path / "a.csv", pairs))


def test_a_narrow_noisy_range_is_not_reliable(few_resamples, tmp_path):
    pairs = [(size, tokens) for size in (1e8, 1.2e8, 1.4e8, 1.6e8) for tokens in (1e10, 1.2e10, 1.4e10)]
    fit = api.scaling(write_points(tmp_path / "a.csv", pairs, noise=0.01))
    assert not fit.reliable and "poorly pinned down" in fit.caveats[0]


def test_a_bad_number_gets_its_line(tmp_path):
    (tmp_path / "a.csv").write_text("parameters;tokens;loss\n1e8;1e9;3,2\n")
    with pytest.raises(InputError, match="line 2: loss is '3,2'"):
        api.scaling(tmp_path / "a.csv")


def test_a_row_of_totals_is_no_run(tmp_path):
    rows = [(size, tokens, 3.0) for size, tokens in GRID]
    lines = [",".join(map(str, row)) for row in [*rows, np.sum(rows, 0)]]
    (tmp_path / "a.csv").write_text("\n".join(["parameters,tokens,loss", *lines]))
    with pytest.raises(InputError, match="line 83: this row is the total"):
        api.scaling(tmp_path / "a.csv")


def test_runs_that_were_scored_on_other_text_are_not_fitted(train):
    runs = [train(str(tokens), {"train.steps": 1, "eval.max_tokens": tokens}) for tokens in (64, 128)]
    with pytest.raises(InputError, match="cannot support a fit"):
        api.scaling(runs[0].path, runs[0].path)
    with pytest.raises(InputError, match="2 different validation texts"):
        api.scaling(*(run.path for run in runs))


def test_tables_and_runs_are_fitted_together_only_if_they_were_scored_on_the_same_text(tiny, tmp_path):
    for tokens in (64, 128):
        grid = [f"run_dir={tmp_path / str(tokens)}", "train.steps=1", f"eval.max_tokens={tokens}"]
        api.sweep(tiny, grid, nproc=1)
    with pytest.raises(InputError, match="cannot support a fit"):
        api.scaling(tmp_path / "64/sweep.csv", tmp_path / "64/run")
    for other in ("128/sweep.csv", "128/run"):
        with pytest.raises(InputError, match="2 different validation texts"):
            api.scaling(tmp_path / "64/sweep.csv", tmp_path / other)


def test_a_run_whose_weights_are_suspect_is_not_fitted(train, caplog):
    run = train()
    assert points_of_runs([run], non_embedding=False)
    peer = train("peer", {"seed": 1})
    fingerprint = run.metrics.at(2)["fingerprint"]
    run.record_event("shared", 2, peer=peer.path.name, after=0, fingerprint=fingerprint)
    assert not points_of_runs([run], non_embedding=False) and "computed otherwise" in caplog.text


def test_a_sweep_resumes_survives_a_failure_and_tabulates(tiny, train, tmp_path):
    grid = [f"run_dir={tmp_path / 'grid'}", "optim.lr=3e-3,1e6", "seed=0,1", "optim.betas=[0.9,0.95]"]
    train("grid/optim.lr=3e-3,seed=1", {"seed": 1}, stop_at=2)
    result = api.sweep(tiny, grid, nproc=1)
    assert [run.state for run in result.runs] == ["finished", "finished", "failed", "failed"]
    assert bits(RunFolder(result.runs[1].run_dir)) == bits(train("alone", {"seed": 1}))
    (group,), losses = result.groups, [run.loss for run in result.runs[:2]]
    assert (group.mean, group.deviation) == pytest.approx((np.mean(losses), np.std(losses, ddof=1)))
    assert len((tmp_path / "grid/sweep.csv").read_text().splitlines()) == 3
    for pattern in "*", "*/":  # as a shell expands them
        assert api.report(*(tmp_path / "grid").glob(pattern), out=tmp_path / "grid").endswith("report.html")
    (tmp_path / "grid/notes").mkdir()
    with pytest.raises(InputError, match="notes is not a run folder"):
        api.report(*(tmp_path / "grid").iterdir(), out=tmp_path)
    before = list(RunFolder(result.runs[0].run_dir).events)
    assert api.sweep(tiny, grid, nproc=1) == result and list(RunFolder(result.runs[0].run_dir).events) == before


@pytest.mark.slow
def test_a_sweep_at_fixed_budgets_feeds_a_fit(few_resamples, tiny, tmp_path):
    grid = [f"run_dir={tmp_path / 'grid'}", "model.width=8,16,24", "train.flops=4e7,8e7,16e7"]
    result = api.sweep(tiny, grid, nproc=1)
    assert all(1 <= run.flops / float(run.settings["train.flops"]) < 1.6 for run in result.runs)
    from_runs, from_table = api.scaling(tmp_path / "grid"), api.scaling(tmp_path / "grid/sweep.csv")
    for non_embedding in False, True:  # the table has the total parameters, and must not count beside the runs
        assert api.scaling(*(tmp_path / "grid").iterdir(), non_embedding=non_embedding, out=tmp_path).points == 9
    assert (tmp_path / "scaling.html").exists()
    RunFolder(result.runs[0].run_dir).record_event("failure", 9, error="diverged")
    assert api.scaling(tmp_path / "grid").points == 8
    assert (from_runs.points, from_table.points, from_runs.reliable) == (9, 9, False)


def test_a_mistake_anywhere_in_the_grid_comes_before_any_run(tiny, tmp_path):
    with pytest.raises(InputError, match="does not divide"):
        api.sweep(tiny, [f"run_dir={tmp_path / 'grid'}", "model.heads=2,3"])
    with pytest.raises(InputError, match=r"nowhere\.txt"):
        api.sweep(tiny, [f"run_dir={tmp_path / 'grid'}", f"data.train={tiny['data']['train']},nowhere.txt"])
    assert not (tmp_path / "grid").exists()


def test_a_signal_in_a_runs_last_moments_and_a_time_limit_stop_the_sweep(tiny, tmp_path, monkeypatch):
    grid = [f"run_dir={tmp_path / 'grid'}", "seed=0,1"]
    monkeypatch.setattr("ostro.train.evaluator.generate", lambda *_: signal.raise_signal(signal.SIGTERM) or "")
    result = api.sweep(tiny, grid, nproc=1)
    assert [run.state for run in result.runs] == ["finished"] and not result.finished
    late = api.sweep(tiny, [*grid, "runtime.time_limit_minutes=1e-5"], nproc=1)
    assert [run.state for run in late.runs] == ["finished", "stopped"]
    assert api.load_recipe(late.runs[1].run_dir).runtime.time_limit_minutes == 1e-5  # not what was left of it
