import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from ostro import api
from ostro.api import RunError
from ostro.probes.statistics import STATISTICS
from ostro.runs.lineage import lineage_of
from ostro.tools.report.charts import MAX_FRAMES, densities, heat_maps_of, thinned
from tests.support import bits, events
from tests.train.test_guard import UNSTABLE

REPORT = {"trackers.report": True}
HOSTILE = "<img src=x onerror=\"document.title='run'\"><b>bold"


def data_of(page):
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', page.read_text(), re.S)[1])


def in_browser(page, tmp_path):
    """The document after its scripts have run."""
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'browser'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    done = subprocess.run([browser, *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120)
    assert 'data-ready="true"' in done.stdout
    return re.search(r"<main>.*?</main>", done.stdout, re.S)[0]


def test_thinning_never_hides_a_spike():
    values = np.random.default_rng(0).normal(size=400_003)
    values[[7, 8, 123_456, 400_001]] = 50, np.nan, -50, 60
    kept = thinned(values)
    assert {0, 7, 8, 123_456, 400_001, 400_002} <= set(kept) and len(kept) <= 3002


def test_many_probes_are_pooled_without_losing_a_spike():
    def line(step):
        statistics = {"moments": {"rms": 99.0 if step == 777 else 1.0}, "histogram": {"bins": [500], "counts": [step]}}
        return {"step": step, "phase": "train", "activation": {"blocks.0": statistics}}

    inside = heat_maps_of(map(line, range(1, 1001)))
    (row,) = inside["maps"][0]["values"]
    assert len(row) <= 150 and max(row) == 99
    steps = [frame["step"] for frame in inside["frames"]]
    assert (steps[0], steps[-1]) == (1, 1000) and MAX_FRAMES // 2 <= len(steps) <= MAX_FRAMES
    assert len(set(np.diff(steps[:-1]))) == 1


def test_training_ends_by_writing_a_report_that_tells_the_runs_story(train):
    settings = UNSTABLE | REPORT | {"probes.every": 10}
    run = train(overrides=settings, stop_at=5)
    assert data_of(run.path / "report.html")["runs"][0]["state"]["mood"] == "Stopped"
    (shown,) = data_of(train(overrides=settings).path / "report.html")["runs"]
    assert shown["curves"]["loss"]["y"] == [line["loss"] for line in run.metrics]
    assert shown["curves"]["loss"]["flops"] == [line["flops"] for line in run.metrics]
    assert shown["marks"]["rollback"]["step"] == [event["step"] for event in events(run, "rollback")]
    assert shown["marks"]["restart"]["step"] == [5] and shown["abandoned"]
    assert all(
        words in shown["state"]["words"] for words in ("Finished all 90", "which the totals leave out", "resumed once")
    )
    assert {"Update over weight", "Largest attention logit"} <= {each["title"] for each in shown["probes"]["maps"]}
    assert "measured float32 matrix product" in shown["figures"][-1][2]


def test_a_live_a_failed_and_an_unbegun_run(train, tmp_path):
    live = train("live", stop_at=3)
    live.events.path.write_text(json.dumps(next(iter(live.events))) + '\n{"event": "sto')
    with pytest.raises(RunError):
        train("failed", REPORT | {"optim.lr": 1e6, "probes.every": 1})
    assert (tmp_path / "failed/report.html").exists()
    api.report(live.path, tmp_path / "failed", train("unbegun", stop_at=0).path, out=tmp_path / "all.html")
    data = data_of(tmp_path / "all.html")
    assert [run["state"]["mood"] for run in data["runs"]] == ["Training", "Failed", "Stopped"]
    assert ["optim.lr", "0.003", "1000000.0", "0.003"] in data["differences"]


def test_the_page_draws_and_users_text_stays_text(train, tmp_path):
    settings = {"eval.sample_prompt": f"</script>{HOSTILE}", "probes.every": 2, "data.validation.name": HOSTILE}
    runs = train(HOSTILE, settings), train("other", {"seed": 1})
    api.report(*(run.path for run in runs), out=tmp_path / "page.html")
    shown = in_browser(tmp_path / "page.html", tmp_path)
    assert "<img src=x" not in shown and "<b>bold" not in shown and "font-weight:bold" not in shown
    assert "&lt;/script&gt;&lt;img" in shown and shown.count("js-plotly-plot") > 12


def test_running_out_of_memory_is_on_record(train, tmp_path, monkeypatch):
    monkeypatch.setattr("ostro.train.trainer.Trainer.forward_backward", lambda *_: bytearray(2**60))
    with pytest.raises(RunError, match="Out of memory"):
        train(overrides=REPORT)
    assert "Failed at step 0 of 6. Out of memory" in data_of(tmp_path / "run/report.html")["runs"][0]["state"]["words"]


def test_abandoned_steps_beyond_the_record_are_in_their_place(train):
    run = train(overrides=UNSTABLE)
    rollback = events(run, "rollback")[0]
    run.metrics.cut_after(rollback["step"] - 3)
    (shown,) = data_of(Path(api.report(run.path)))["runs"]
    assert shown["marks"]["rollback"]["tokens"][0] == run.timeline.after(rollback["step"]).tokens
    assert shown["marks"]["rollback"]["time"][0] > shown["curves"]["loss"]["time"][-1]


def test_the_gradient_noise_scale_has_a_chart(train):
    run = train(overrides={"probes.every": 2, "probes.noise_scale": True})
    scales = [line["gradient_noise"]["model"]["noise_scale"]["smoothed"] for line in run.probes]
    (shown,) = data_of(Path(api.report(run.path)))["runs"]
    assert shown["evaluations"]["Gradient noise scale: tokens, smoothed"]["y"] == list(filter(None, scales)) != []


def test_the_map_of_gradients_leaves_the_loss_scale_out():
    lines = [
        {"step": step, "phase": "train", "loss_scale": scale, "activation_gradient": {"blocks.0": {"moments": moments}}}
        for step, scale, moments in ((1, 8.0, {"rms": 16.0}), (2, 4.0, {"rms": 8.0}), (3, None, {"rms": 3.0}))
    ]
    assert heat_maps_of(lines)["maps"][0]["values"] == [[2, 2, 3]]
    assert heat_maps_of(lines[:2]) == {"maps": [], "steady": [["Residual stream's gradient, RMS", "2"]], "frames": []}


def test_a_smooth_distribution_has_a_smooth_histogram():
    """Sizes that are even on the page's log axis. As plain shares their bins differ by two thirds."""
    sizes = 2 ** np.linspace(-8, 8, 400_000, endpoint=False)
    values = torch.tensor([*sizes, *-sizes, *[0.0] * 190_000, *[np.inf] * 10_000])
    counts = STATISTICS["histogram"].measure(values)["counts"].value
    bins = counts.nonzero().flatten()
    drawn = densities(bins.tolist(), counts[bins].tolist())
    assert drawn["densities"] == pytest.approx([0.8 / 32] * 128, rel=0.002)
    assert (drawn["near_zero"], drawn["non_finite"]) == (0.19, 0.01)
    assert counts[drawn["bins"]].max() > 1.6 * counts[drawn["bins"]].min()


def test_a_fork_is_joined_to_its_ancestors_and_each_source_has_its_loss(train, corpus, tmp_path):
    sources = [{"path": str(corpus), "name": name} for name in ("web", HOSTILE)]
    first = train("old/first", {"data.train": sources, "checkpoint.every": 2, "eval.every": 2})
    second = train("old/second", {"data.train": sources, "fork": {"from": str(first.path), "step": 4}, "seed": 1})
    train("old/third", {"data.train": sources, "fork.from": str(second.path), "train.steps": 8})
    losses = [[line["source_losses"]["web"] for line in run.metrics] for run in (first, second)]
    moved = (tmp_path / "old").rename(tmp_path / "new")
    page = Path(api.report(moved / "third"))
    (shown,) = data_of(page)["runs"]
    assert [each["sources"]["web"]["y"] for each in shown["ancestors"]] == [losses[0][:4], losses[1]]
    assert [each["evaluations"]["validation (validation)"]["step"] for each in shown["ancestors"]] == [[2, 4], [6]]
    times = [time for each in (*shown["ancestors"], shown) for time in each["curves"]["loss"]["time"]]
    assert len(times) == 8 and times == sorted(times) and shown["sources"].keys() == {"web", HOSTILE}
    document = in_browser(page, tmp_path)
    assert "Training loss on each source" in document and "font-weight:bold" not in document

    shutil.rmtree(moved / "first")
    train("new/first", {"seed": 2})
    (shown,) = data_of(Path(api.report(moved / "third")))["runs"]
    assert [each["name"] for each in shown["ancestors"]] == ["second"] and "or replaced" in shown["state"]["words"]


@pytest.mark.slow
def test_a_fork_descends_from_steps_that_its_parent_later_gave_up(train):
    settings = UNSTABLE | {"train.micro_batch_size": 10}
    plan = events(train("whole", settings), "rollback")[0]["rollback"]
    parent = train("parent", settings, stop_at=plan["anchor"] + 1)
    then = bits(parent)
    fork = train("fork", settings | {"fork.from": str(parent.path)}, stop_at=plan["anchor"] + 2)
    assert bits(train("parent", settings))[: len(then)] != then
    (ancestor,) = lineage_of(fork).ancestors
    assert [line["fingerprint"] for line in ancestor.metrics()] == [line["fingerprint"] for line in then]
