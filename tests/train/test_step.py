import gc
import gzip
import json
import math
import random
import weakref
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from ostro import api
from ostro.config.data import IGNORED
from ostro.config.recipe import OptimSection, ParallelSection
from ostro.hf.families import family_of
from ostro.model.loss import LossSettings
from ostro.model.weights import initial_weights, skeleton
from ostro.ops.update import Compiled, Fused, Update
from ostro.optim.adamw import AdamW
from ostro.optim.base import Parameter, Settings
from ostro.parallel.apply import parallelize
from ostro.parallel.layout import Shard
from ostro.runtime.world import World, on_device
from ostro.seeds import derive_seed
from ostro.specs import spec_of
from ostro.torch_private import each, fused_adamw_
from tests.models import load_theirs, their_gradients
from tests.ranks import Trainer, on_ranks, open_trainer
from tests.support import LLAMA, RunFolder, bits, events

CPU = torch.device("cpu")


def trainer_of(run, world=None):
    trainer = Trainer(run.recipe, run.batches(), world or World())
    trainer.begin(initial_weights(run.recipe.model.architecture, run.recipe.seed))
    return trainer


def gradients_of(trainer):
    return {shard.name: shard.gradient.clone() for shard in trainer.layout.shards}


def worst_disagreement(run, folder, reference_decay):
    """Of loss and of gradients, over the run's steps, with transformers under torch's AdamW."""
    api.export(run.path, folder, step=0, verify=False)
    reference, trainer, architecture = load_theirs(folder), trainer_of(run), run.recipe.model.architecture
    groups = [
        {
            "params": [p for p in reference.parameters() if (p.dim() > 1) == decays],
            "weight_decay": reference_decay * decays,
        }
        for decays in (True, False)
    ]
    optimizer, worst = torch.optim.AdamW(groups, betas=(0.9, 0.95)), [0.0, 0.0]
    for step in range(1, trainer.steps + 1):
        record = trainer.step()
        inputs, targets, _ = on_device(trainer.batches.read(trainer.batches.sequences(step)), CPU)
        loss = F.cross_entropy(reference(inputs).logits.mT, targets)
        loss.backward()
        theirs = their_gradients(reference, family_of(architecture), architecture)
        gap = max((theirs[name] - ours).abs().max() for name, ours in gradients_of(trainer).items())
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        worst = [max(worst[0], abs(loss.item() - record.loss)), max(worst[1], gap, abs(norm / record.grad_norm - 1))]
        for group in optimizer.param_groups:
            group["lr"] = record.lr
        optimizer.step()
        optimizer.zero_grad()
    return worst


@pytest.mark.parametrize("family", [{"model.scale_by_inverse_layer": True}, LLAMA], ids=["gpt2", "llama"])
def test_twenty_steps_agree_with_transformers_under_torchs_adamw(train, tmp_path, family):
    run = train(overrides=family | {"train.steps": 20}, stop_at=0)
    assert max(worst_disagreement(run, tmp_path / "export", reference_decay=0.1)) < 1e-5
    assert min(worst_disagreement(run, tmp_path / "export", reference_decay=0.0)) > 1e-4


def test_a_steps_gradient_is_its_micro_batches_added_in_order(train):
    run = train(overrides={"model.dropout": 0.1}, stop_at=0)
    trainer, architecture = trainer_of(run), run.recipe.model.architecture
    windows, parts = trainer.batches.sequences(1), []
    trainer.forward_backward(trainer.batch(1))
    for index in range(5):
        model = spec_of(architecture).build(initial_weights(architecture, 0)).train()
        batch = on_device(trainer.batches.read(windows[2 * index : 2 * index + 2]), CPU)
        model.loss(*batch, LossSettings(1 / 160), derive_seed(0, "dropout", 1, index))[0].backward()
        parts.append({name: parameter.grad for name, parameter in model.named_parameters()})
    ours = gradients_of(trainer)
    assert all(torch.equal(ours[name], sum(part[name] for part in parts)) for name in ours)
    assert not all(torch.equal(ours[name], sum(part[name] for part in parts[::-1])) for name in ours)


def test_the_fingerprint_of_step_zero_is_the_same_on_every_machine(train):
    assert train(stop_at=0).checkpoints.at(0).manifest["fingerprint"] == "ab4043b5fa977022"
    assert train("other", {"seed": 1}, stop_at=0).checkpoints.at(0).manifest["fingerprint"] != "ab4043b5fa977022"


def uneven_rows(world, run):
    trainer = trainer_of(run, world)
    windows = [w._replace(targets=count) for w, count in zip(trainer.batches.sequences(1), (10, 100, 1, 0))]
    trainer.batches.sequences = lambda _: windows
    loss = world.reduce(trainer.forward_backward(trainer.batch(1))).sum().item() / 111
    batch = trainer.batches.read(windows)
    return loss, {name: gradient.numpy() for name, gradient in gradients_of(trainer).items()}, batch


@pytest.mark.parametrize(("size", "ranks"), [(4, 1), (1, 1), (2, 2), (1, 3)])
def test_the_loss_is_a_sum_over_the_steps_true_targets(train, size, ranks):
    run = train(overrides={"data.seq_len": 100, "train.batch_size": 4, "train.micro_batch_size": size}, stop_at=0)
    loss, gradients, batch = on_ranks(ranks, uneven_rows, run)[0]
    model, (inputs, targets, _) = api.load(run.path).model, on_device(batch, CPU)
    assert (targets != IGNORED).sum() == 111
    expected = F.cross_entropy(model(inputs).mT, targets)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-6)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(torch.from_numpy(gradients[name]), parameter.grad, atol=1e-6, rtol=1e-4)


def test_gradients_are_summed_in_fp32_under_bf16(trained):
    model = skeleton(trained.recipe.model.architecture, torch.bfloat16)
    layout, bias = parallelize(model, World(), CPU, ParallelSection(shard="none")), model.blocks[0].mlp.up.bias
    layout.run([(0, True), (1, True)], 2, lambda index, _: (bias * (256, 1)[index]).sum(), False, 1.0)
    assert bias.dtype == torch.bfloat16
    assert next(shard for shard in layout.shards if shard.name == "blocks.0.mlp.up.bias").gradient[0] == 257


def test_decay_shrinks_each_matrix_once_and_nothing_else(train):
    trainer = trainer_of(train(stop_at=0))
    for shard in trainer.layout.shards:
        shard.weight.fill_(1)
    trainer.optimizer.update(1, lr=0.5, gradient_factor=1)
    for shard in trainer.layout.shards:
        assert (shard.weight == torch.tensor(0.95 if len(shard.shape) == 2 else 1.0)).all()


def updated_whole_and_in_shards(device, kernel=Fused):
    generator, draw = torch.Generator().manual_seed(0), random.Random(0)
    weight, gradient = torch.randn(2, 30001, 1, generator=generator).to(device)
    for edges in ([0, 30001], sorted({0, 30001, *draw.sample(range(30001), 200)})):
        spans = [range(*pair) for pair in pairwise(edges)]
        parts = [[tensor[span.start : span.stop].clone() for tensor in (weight, gradient)] for span in spans]
        shards = [Shard("w", (30001, 1), span, *part, span) for span, part in zip(spans, parts)]
        optimizer = AdamW([Parameter(shard, Settings(0.1)) for shard in shards], OptimSection(), kernel)
        for number in (1, 2, 3):
            optimizer.update(number, 0.1, 0.37 * number)
        yield torch.cat([updated for updated, _ in parts]) - weight


def test_the_update_does_not_depend_on_where_shards_begin(monkeypatch):
    whole, sharded = updated_whole_and_in_shards(CPU)
    assert torch.equal(whole, sharded) and whole.all()
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):  # where the kernel is known to need the padding
        monkeypatch.setattr("ostro.ops.update.LANES", 1)
        assert not torch.equal(*updated_whole_and_in_shards(CPU))


@pytest.mark.parametrize("kernel", [Update, pytest.param(Compiled, marks=pytest.mark.slow)])
def test_the_other_updates_do_not_either_and_agree_with_torchs(kernel):
    whole, sharded = updated_whole_and_in_shards(CPU, kernel)
    assert torch.equal(whole, sharded)
    torch.testing.assert_close(whole, next(updated_whole_and_in_shards(CPU)), atol=1e-6, rtol=1e-5)


def test_torchs_private_operations_are_the_public_ones():
    a, b = torch.rand(2, 37, generator=torch.Generator().manual_seed(0))
    each.copy_([copy := torch.empty(37, dtype=torch.bfloat16)], [a])
    assert torch.equal(each.mul([a], 0.3)[0], a * 0.3) and torch.equal(copy, a.bfloat16())
    each.add_([total := a.clone()], each.sub([b], [a]))
    assert torch.equal(total, a + (b - a))
    largest, broken = each.norm([-a, b / 0 * 0], math.inf)
    assert largest == a.max() and broken.isnan()
    theirs, options = (
        torch.nn.Parameter(a.clone()),
        {"lr": 0.1, "eps": 1e-8, "weight_decay": 0.1, "amsgrad": False, "maximize": False},
    )
    theirs.grad = b
    torch.optim.AdamW([theirs], fused=True, **options).step()
    fused_adamw_([a], [b], [a * 0], [a * 0], [], [torch.ones(())], beta1=0.9, beta2=0.999, **options)
    assert torch.equal(a, theirs)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_follows_fp32_and_keeps_fp32_state(train, precision):
    full, low = train("full"), train("low", {"train.precision": precision})
    for one, other in zip(full.metrics, low.metrics):
        assert other["loss"] != one["loss"] and other["loss"] == pytest.approx(one["loss"], abs=0.01)
        assert other["grad_norm"] == pytest.approx(one["grad_norm"], rel=0.03)
    for slot in ("weights", "first_moment", "second_moment"):
        assert low.checkpoints.at(6).source(slot)("blocks.0.mlp.up.weight", range(1)).dtype == torch.float32


def test_the_loss_scale_falls_and_grows_with_one_event_for_each_change(train):
    settings = {"train.precision": "fp16", "train.loss_scale": 2**26, "train.loss_scale_growth_steps": 3}
    run = train(overrides=settings | {"train.steps": 24})
    lines = list(run.metrics)
    changes = [(a["step"], b["loss_scale"] / a["loss_scale"]) for a, b in pairwise(lines)]
    recorded = [
        (event["step"], event["new"] / event["old"]) for event in events(run, "loss scale") if event["step"] < 24
    ]
    assert recorded == [change for change in changes if change[1] != 1] and {2, 0.5} == {ratio for _, ratio in recorded}
    assert [line["skipped"] for line in lines[:6]] == ["loss scale overflow"] * 6
    assert not events(run, "skip") and not events(run, "rollback")
    assert run.checkpoints.at(24).manifest["state"]["updates"] == sum("skipped" not in line for line in lines)


def test_the_record_of_a_run(train):
    run = train(overrides={"train.tokens": 700, "train.batch_ramp": [[2, 1], [4, 3]]})
    lines, model = list(run.metrics), run.recipe.model
    assert [line["tokens"] for line in lines] == [32, 96, 160, 320, 480, 640, 800]
    assert lines[0]["loss"] == pytest.approx(math.log(301), abs=0.05) and lines[-1]["loss"] < lines[0]["loss"]
    per_sequence = 6 * 16 * (2 * 12 * 16**2 + 301 * 16) + 12 * 2 * 136 * model.width
    assert lines[-1]["flops"] == 50 * per_sequence
    assert lines[-1]["flops_non_embedding"] == 6 * 800 * (2 * (12 * 16**2 + 13 * 16) + 2 * 16)
    assert [event["event"] for event in run.events] == ["start", "finish"]
    assert events(run, "start")[0]["versions"]["torch"] == torch.__version__
    (log,) = (run.path / "logs").iterdir()
    assert f"loss {lines[-1]['loss']:.4f}" in log.read_text()


def test_a_profile_traces_two_warm_steps_and_leaves_the_bits(tiny, train, tmp_path):
    api.train(tiny, {"run_dir": str(tmp_path / "traced")}, nproc=1, profile=True)
    (trace,) = (tmp_path / "traced/profile").iterdir()
    names = [event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    assert trace.name == "step-00000003-rank-0.json.gz" and names.count("update") == 2 and "aten::mm" in names
    assert "aten::" in next((tmp_path / "traced/logs").iterdir()).read_text()
    assert bits(RunFolder(tmp_path / "traced")) == bits(train())


def test_a_finished_trainer_can_be_freed(trained):
    with open_trainer(trained.recipe, trained.batches(), World()) as trainer:
        weight = weakref.ref(trainer.layout.shards[0].weight)
    del trainer
    gc.collect()
    assert weight() is None
