"""Each example gives one hash on any layout and across a resume, and agrees with a plain PyTorch loop."""

import math
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from ostro import api
from tests.plugins.test_ideas import IDEAS
from tests.ranks import LaunchOptions, on_ranks, train_as_rank, train_on
from tests.support import RunFolder, bits, events

FOLDER = Path(__file__).parents[2] / "examples"
EXAMPLES = {
    "gated_attention": {"model.attention": "gated"},
    "sine_mlp": {"model.mlp": {"name": "sine", "frequency": 2}},
    "lion": {"optim.name": "lion", "optim.options": {"betas": [0.8, 0.9]}},
    "row_rms": {"optim.name": "row_rms"},
    "label_smoothing": {"train.loss": {"name": "smoothed", "amount": 0.3}},
    "auxiliary_loss": {"model.block": {"name": "quiet", "weight": 50}},
    "stairs_schedule": {"optim.schedule": "stairs"},
    "callback": {"callbacks": ["watch"]},
}
STEPS, LR, WARMUP = 4, 3e-3, 2
COMMON = {"train.steps": STEPS, "probes.every": 2, "optim.schedule": "constant", "model.qkv_bias": False}
COMMON |= {"checkpoint.every": 2}


def settings_of(name):
    return COMMON | EXAMPLES[name] | {"plugins": [str(FOLDER / f"{name}.py")]}


def train_all(world, recipe, folder, shards):
    for name in EXAMPLES:
        for shard in shards:
            settings = settings_of(name) | {"run_dir": f"{folder}/{name}-{shard}", "parallel.shard": shard}
            if shard == "full":
                settings["parallel.activation_checkpointing"] = "all"
            train_as_rank(world, recipe, settings, LaunchOptions(stop_at=3 if shard == "optimizer" else None))


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """Each example on one rank, and a copy that has lost its last checkpoint and is resumed from step 2 on three."""
    folder = tmp_path_factory.mktemp("examples")
    for name in EXAMPLES:
        run = train_on(1, tiny, folder / name, settings_of(name))
        killed = RunFolder(shutil.copytree(run.path, folder / f"{name}-full"))
        shutil.rmtree(killed.checkpoints.at(STEPS).path)
    on_ranks(3, train_all, tiny, folder, ["full"])
    return lambda name: RunFolder(folder / name)


def test_every_example_is_tested_is_short_and_shows_a_command_that_loads(monkeypatch):
    monkeypatch.chdir(FOLDER.parent)
    assert sorted(path.stem for path in FOLDER.glob("*.py")) == sorted(EXAMPLES | IDEAS)
    for path in FOLDER.glob("*.py"):
        (command,) = re.findall(r"^ostro train (.*)", path.read_text(), re.M)
        recipe, *overrides = shlex.split(command)
        assert api.plan(recipe, overrides).parameters and len(path.read_text().splitlines()) < 45


@pytest.mark.parametrize("name", EXAMPLES)
def test_one_hash_on_any_ranks_and_sharding_and_across_a_resume(runs, name):
    assert bits(runs(f"{name}-full")) == bits(runs(name)) and list(runs(f"{name}-full").evals) == list(runs(name).evals)
    assert [(each["step"], each["processes"]) for each in events(runs(f"{name}-full"), "start")] == [(0, 1), (2, 3)]
    assert api.replay(runs(name).path, STEPS, nproc=1).reproduced
    assert (bits(runs(name))[-1]["fingerprint"] == bits(runs("callback"))[-1]["fingerprint"]) == (name == "callback")


@pytest.mark.slow
def test_one_hash_under_the_other_kinds_of_sharding(runs, tiny, tmp_path):
    on_ranks(3, train_all, tiny, tmp_path, ["none", "optimizer"])
    for name in EXAMPLES:
        api.train(tmp_path / f"{name}-optimizer", nproc=1)
        assert [bits(RunFolder(tmp_path / f"{name}-{shard}")) for shard in ("none", "optimizer")] == [
            bits(runs(name))
        ] * 2


def plain_loop(run, name):
    """One process, the whole batch at once, all the logits, and torch's own clipping. Returns each step's figures."""
    model, batches = api.load(run.path, step=0).model, run.batches()
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    if name == "lion":
        optimizer = runpy.run_path(FOLDER / "lion.py")["Lion"](groups, LR, betas=(0.8, 0.9))
    elif name == "row_rms":
        optimizer = runpy.run_path(FOLDER / "row_rms.py")["RowRMS"](groups, LR)
    else:
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    sizes, lines = [], []
    for block in model.blocks:
        block.register_forward_hook(lambda _, inputs, output: sizes.append((output - inputs[0]).square().mean()))
    for step in range(1, STEPS + 1):
        sizes.clear()
        batch = batches.read(batches.sequences(step))
        logits, targets = model(torch.tensor(batch.inputs)).flatten(0, 1), torch.tensor(batch.targets).flatten()
        objective = F.cross_entropy(logits, targets, label_smoothing=0.3 if name == "label_smoothing" else 0)
        penalty = 50 * sum(sizes) if name == "auxiliary_loss" else torch.zeros(())
        optimizer.zero_grad()
        (objective + penalty).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = LR * min(1, step / WARMUP) * ([1, 1, 0.3, 0.09][step - 1] if name == "stairs_schedule" else 1)
        optimizer.step()
        figures = {"loss": F.cross_entropy(logits, targets), "grad_norm": norm, "objective": objective}
        figures |= {"aux_loss": penalty, "embedding_norm": model.embedding.tokens.norm()}
        lines.append({key: value.item() for key, value in figures.items()})
    return lines, model


def distance(run, model):
    """Between the two loops' weights, as a share of how far training has moved them."""
    first, last = (api.load(run.path, step=step).model for step in (0, STEPS))
    start, ours, theirs = (torch.nn.utils.parameters_to_vector(each.parameters()) for each in (first, last, model))
    return ((ours - theirs).norm() / (ours - start).norm()).item()


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_plain_pytorch_loop_agrees(runs, name):
    run = runs(f"{name}-full")
    lines, model = plain_loop(run, name)
    for ours, theirs in zip(run.metrics, lines, strict=True):
        shared = ours.keys() & theirs.keys()
        assert {key: ours[key] for key in shared} == pytest.approx({key: theirs[key] for key in shared}, rel=2e-5)
    assert distance(run, model) < 1e-3
    if name in ("lion", "row_rms", "label_smoothing", "auxiliary_loss", "stairs_schedule"):
        assert distance(run, plain_loop(run, "none of them")[1]) > 0.02


def test_what_the_examples_log_is_in_the_metrics(runs):
    last = {name: runs(name).metrics.last() for name in EXAMPLES}
    assert last["label_smoothing"]["objective"] != last["label_smoothing"]["loss"]
    quiet = last["auxiliary_loss"]
    assert quiet["update_rms"] == pytest.approx(math.sqrt(quiet["aux_loss"] / 50 / 2), rel=0.2)
    losses, smoothed = zip(*((line["loss"], line["smoothed_loss"]) for line in runs("callback").metrics))
    assert smoothed[-1] == 0.9 * smoothed[-2] + 0.1 * losses[-1]
