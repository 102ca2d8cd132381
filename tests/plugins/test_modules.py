"""Plug-in MLPs, attention, norms and blocks."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ostro import api
from ostro.api import InputError, RunError
from tests.plugins.test_examples import FOLDER
from tests.ranks import on_ranks, train_as_rank
from tests.support import LLAMA, RunFolder, bits

SAME = """
extend.mlp("same")(extend.MLP)
extend.attention("same")(extend.Attention)
extend.block("same")(extend.Block)
"""
PLAIN = """
@extend.block("plain")
class Plain(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(config.width), nn.Linear(config.width, 3 * config.width)
        self.shift = nn.Conv1d(config.width, config.width, 2, padding=1, groups=config.width)
        self.experts = nn.ModuleList(nn.Linear(config.width, config.width) for _ in range(2 + layer))
        self.tied = self.experts[0]
        self.unused, self.fixed = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(2, 2), requires_grad=False)
        self.router = torch.randn(config.width, len(self.experts))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("count", torch.tensor(7))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x))[:, None].chunk(3, -1)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0] * self.fixed[0, 0]
        x = x + F.dropout(self.shift(x.mT)[..., :-1].mT, 0.1, self.training) + self.tied(x) / self.count
        choice = (x[:, 0] @ self.router).argmax(-1)
        for number, expert in enumerate(self.experts):
            if (choice == number).any():  # so a pass may leave an expert without a gradient
                x = x + expert(x) * (choice == number)[:, None, None]
        extend.add_loss(x.square().mean() / 100)
        return x

extend.norm("torchs")(nn.RMSNorm)
"""


def mlp(body, setup="pass"):
    return f"""
@extend.mlp("mine")
class Mine(extend.MLP):
    def __init__(self, config):
        super().__init__(config)
        {setup}

    def forward(self, x):
        {body}
"""


@pytest.mark.parametrize("kind", ["mlp", "attention", "block"])
def test_a_built_in_part_as_a_plugin_has_the_same_bits_and_counts(train, plugin, kind):
    settings = LLAMA | {"model.window": 5, "model.window_layers": "alternate", "model.qk_norm": True}
    ours = train("ours", settings | plugin(SAME) | {f"model.{kind}": "same"})
    assert bits(ours) == bits(train("theirs", settings)) and ours.recipe.model.counts


def train_each(world, recipe, folder, runs):
    for name, settings in runs.items():
        train_as_rank(world, recipe, settings | {"run_dir": f"{folder}/{name}"})


@pytest.mark.slow
def test_a_plain_module_keeps_its_bits_in_every_precision_and_layout(train, plugin, tiny, tmp_path):
    base = plugin(PLAIN) | {"model.block": "plain", "model.norm": "torchs", "train.steps": 3, "probes.every": 2}
    base["probes.activations"] = {"blocks.*": ["moments"], "blocks.*.shift": ["moments"]}
    layouts = {"fp32": "none", "bf16": "full", "fp16": "optimizer"}
    runs = {key: base | {"train.precision": key, "parallel.shard": shard} for key, shard in layouts.items()}
    runs["fp16"]["train.loss_scale"] = 256
    runs["bf16"]["parallel.activation_checkpointing"] = "all"
    for name, settings in runs.items():
        train(name, settings, stop_at=1)
    on_ranks(2, train_each, tiny, tmp_path, runs | {"pipeline": base | {"parallel.pipeline": 2}})
    alone = {name: bits(train(f"{name}-alone", settings)) for name, settings in runs.items()}
    assert {name: bits(RunFolder(tmp_path / name)) for name in runs} == alone
    for name, tolerance in (("pipeline", 1e-5), ("bf16", 0.05), ("fp16", 0.01)):
        for ours, theirs in zip(RunFolder(tmp_path / name).metrics, alone["fp32"], strict=True):
            assert all(ours[key] == pytest.approx(theirs[key], rel=tolerance) for key in ("aux_loss", "grad_norm"))
    first, last = (api.load(tmp_path / "fp32", step=step).model.blocks[1] for step in (0, 3))
    assert last.tied is last.experts[0] and len(last.experts) == 3 and last.count.dtype == torch.int64
    assert all(torch.equal(getattr(first, name), getattr(last, name)) for name in ("unused", "fixed", "router", "mask"))
    assert not torch.equal(first.qkv.weight, last.qkv.weight)
    assert api.replay(tmp_path / "fp32", 3, nproc=1).reproduced


def test_a_constructors_values_follow_the_seed_and_the_modules_name(train, plugin):
    code = mlp("return super().forward(x)", "nn.init.zeros_(self.down.weight); self.noise = torch.randn(4)")
    settings = plugin(code) | {"model.mlp": "mine"}
    runs = [
        train(str(n), settings | changes, stop_at=0) for n, changes in enumerate([{}, {"model.layers": 3}, {"seed": 1}])
    ]
    (one, two), (deeper, *_), (reseeded, _) = ([block.mlp for block in api.load(run.path).model.blocks] for run in runs)
    assert torch.equal(one.noise, deeper.noise) and not one.down.weight.any()
    assert not torch.equal(one.noise, two.noise) and not torch.equal(one.noise, reseeded.noise)
    assert torch.equal(one.up.weight, api.load(train("stock", stop_at=0).path).model.blocks[0].mlp.up.weight)


def test_buffers_are_in_the_fingerprint(train, plugin):
    runs = [
        train(str(n), plugin(mlp("return x", f"self.table = torch.full([2], {n})")) | {"model.mlp": "mine"}, stop_at=0)
        for n in range(2)
    ]
    assert len({run.checkpoints.at(0).manifest["fingerprint"] for run in runs}) == 2


def test_counts_are_of_the_real_model_and_need_no_code_later(train, tiny, tmp_path):
    settings = {"plugins": [str(FOLDER / "gated_attention.py")], "model.attention": "gated"}
    run, stock, plan = train("run", settings), train("stock"), api.plan(tiny, settings)
    model, counted = api.load(run.path).model, []
    for each in (model, api.load(stock.path).model):
        with FlopCounterMode(display=False) as counter:
            each(torch.zeros(1, 16, dtype=torch.long)).sum().backward()
        counted.append(counter.get_total_flops())
    assert plan.parameters == sum(parameter.numel() for parameter in model.parameters())
    assert plan.flops == run.metrics.last()["flops"] == stock.metrics.last()["flops"] + 60 * (counted[0] - counted[1])
    (run.path / "plugins/gated_attention.py").unlink()
    assert f"{plan.parameters:,}" in (tmp_path / api.report(run.path)).read_text()


def test_generation_and_evaluation_see_a_part_that_no_cache_could_serve(train, plugin, corpus):
    code = mlp("return super().forward(x + F.pad(x, (0, 0, 1, -1)) * 5)")
    run = train("run", plugin(code) | {"model.mlp": "mine", "optim.lr": 0.02})
    scorer = api.load(run.path)
    ids = scorer.tokenizer.encode("the cat")
    for _ in range(6):
        ids.append(int(scorer.model(torch.tensor([ids]))[0, -1].argmax()))
    assert "the cat" + api.generate(run.path, "the cat", max_tokens=6, temperature=0) == scorer.tokenizer.decode(ids)
    assert math.isfinite(api.evaluate(run.path, data=corpus, limit=3, nproc=1)["loss"])


def test_a_declared_split_works_under_tensor_parallelism(train):
    settings = {"plugins": [str(FOLDER / f"{name}.py") for name in ("gated_attention", "auxiliary_loss", "row_rms")]}
    settings |= {"model.attention": "gated", "model.block": "quiet", "optim.name": "row_rms", "model.qkv_bias": False}
    settings |= {"train.steps": 3, "probes.every": 2, "probes.activations": {"blocks.0.attention.gate": ["moments"]}}
    whole, split = train("whole", settings), train("split", settings | {"parallel.tensor": 2}, ranks=2)
    for ours, theirs in zip(split.metrics, whole.metrics, strict=True):
        assert all(ours[key] == pytest.approx(theirs[key], rel=1e-4) for key in ("loss", "grad_norm", "aux_loss"))
    seen = [run.probes.last()["activation"]["blocks.0.attention.gate"]["moments"] for run in (whole, split)]
    assert seen[0] == pytest.approx(seen[1], rel=1e-3)


ATTENTION = """
@extend.attention("mine")
class Mine(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal={})
"""
BARE_BLOCK = "extend.block('bare')(lambda config: nn.Linear(config.width, config.width))"
LEAKS_LATER = """
@extend.mlp("mine")
class Mine(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return x.cumsum(1) if self.layer else x
"""
HALVING = "class Halving(nn.Linear):\n    def forward(self, x): return F.linear(x, self.weight / 2, self.bias)\n"
TENSOR = {"parallel.tensor": 2}
REFUSED = {
    "no split": (ATTENTION.format(True), TENSOR, "cannot divide the attention mine, which declares no split"),
    "one undeclared": (
        mlp("return super().forward(x)", "self.a = nn.Parameter(torch.ones(1))"),
        TENSOR,
        "mlp.a declares no",
    ),
    "a wrong split": (
        mlp("return self.down(self.up(x).softmax(-1) * 99)"),
        TENSOR,
        "sum of its parts is not the whole",
    ),
    "its own linear": (
        HALVING + mlp("return super().forward(x)", "self.down.__class__ = Halving"),
        TENSOR,
        "`down` has a",
    ),
    "a loss on a part": (mlp("extend.add_loss(x.sum()); return super().forward(x)"), TENSOR, "only a part"),
    "documents": (ATTENTION.format(True), {"data.mask_documents": True}, "see past the start of their document"),
    "window": (ATTENTION.format(True), {"model.window": 4}, "see past model.window"),
    "a list": (mlp("return x", "self.more = [nn.Linear(2, 2)]"), {}, "plain list `more`"),
    "shared": ("W = nn.Linear(2, 2)" + mlp("return x", "self.w = W"), {}, "shares w.weight with another layer"),
    "half": (mlp("return x", "self.half()"), {}, "should be fp32"),
    "statistics": (
        mlp("return self.n(x.mT).mT", "self.n = nn.BatchNorm1d(16)"),
        {},
        "changed the buffer blocks.0.mlp.n",
    ),
    "a counter": (mlp("self.t = self.t + 1; return x", "self.t = torch.zeros(())"), {}, "changed the buffer"),
    "a Python counter": (mlp("self.t += 1; return x * self.t", "self.t = 0"), {}, "the same output twice"),
    "a changed weight": (mlp("self.up.bias.data += 1; return x"), {}, "changes the parameter mlp.up.bias"),
    "a hook": (mlp("return x", "self.up.bias.register_hook(print)"), {}, "hook on up.bias would be lost"),
    "an alias": (mlp("return x", "self.both = [self.up.weight]"), {}, "plain list `both`"),
    "a drawn list": (mlp("return x", "self.order = torch.randperm(9).tolist()"), {}, "mlp.order is random"),
    "unused": (mlp("return x") + BARE_BLOCK, {"model.block": "bare"}, "No block uses model.mlp"),
    "a later layer": (LEAKS_LATER, {"data.mask_documents": True}, "see past the start of their document"),
    "its own chunk": (mlp("return F.avg_pool1d(x.mT, 4).repeat_interleave(4, 2).mT"), {}, "depends on later tokens"),
    "a late leak": (mlp("return x + (extend.current_step() > 3) * x.roll(-1, 1)"), {}, "depends on later tokens"),
    "other rows": (mlp("return x - x.mean(0)"), {}, "depends on the others in its batch"),
    "a taken key": (mlp("extend.log(loss=1.0); return x"), {}, "`loss`, which is one of Ostro's own keys"),
    "a vector": (mlp("extend.add_loss(x); return x"), {}, r"(?s)one number.*line 12"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_work_is_refused_by_name(tiny, tmp_path, plugin, case):
    code, changes, words = REFUSED[case]
    part = {"model.attention" if "extend.attention" in code else "model.mlp": "mine"}
    with pytest.raises(InputError, match=words):
        overrides = plugin(code) | part | changes | {"run_dir": tmp_path / "run"}
        api.train(tiny, overrides, nproc=changes.get("parallel.tensor", 1))
    assert RunFolder(tmp_path / "run").metrics.last() is None


LAG = """
@extend.block("lag")
class Lag(extend.Block):
    def forward(self, x, context):
        earlier = F.pad(x, (0, 0, 30, 0))[:, : x.shape[1]]
        return super().forward(x + earlier * (context.positions >= 30)[..., None], context)
"""


def test_a_part_that_reaches_far_back_keeps_documents_apart_and_is_sampled_as_it_is(train, plugin):
    settings = {"model.block": "lag", "data.seq_len": 64, "data.mask_documents": True, "train.steps": 1}
    loaded = api.load(train("run", plugin(LAG) | settings).path)
    ids = loaded.tokenizer.encode(prompt := "the cat sees snow. " * 4)
    ((sample,),) = api.sample(loaded, [prompt], samples=1, max_tokens=63 - len(ids), seed=1)
    logits = loaded.model(torch.tensor([ids + sample.tokens]))[0, len(ids) - 1 : -1]
    expected = logits.log_softmax(1)[range(len(logits)), sample.tokens]
    assert len(ids + sample.tokens) > 32 and sample.logprobs == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_part_that_sees_the_future_is_refused(train, plugin):
    train("causal", plugin(ATTENTION.format(True)) | {"model.attention": "mine"}, stop_at=0)
    with pytest.raises(InputError, match="the attention mine, a token's output depends on later tokens"):
        train("leaky", plugin(ATTENTION.format(False)) | {"model.attention": "mine"}, stop_at=0)


def test_attention_that_never_applies_rope_is_refused_unless_the_model_has_none(train, plugin):
    train("rotated", LLAMA | plugin(SAME) | {"model.attention": "same"}, stop_at=0)
    train("later", LLAMA | plugin(SAME) | {"model.attention": "same", "model.rope_layers": [1]}, stop_at=0)
    plain = LLAMA | plugin(ATTENTION.format(True)) | {"model.attention": "mine"}
    with pytest.raises(InputError, match=r"rope has no effect.*model\.rope_layers=\[\]"):
        train("plain", plain, stop_at=0)
    train("plain", plain | {"model.rope_layers": []}, stop_at=0)


def test_a_loss_that_would_drop_a_gradient_is_refused(train, plugin):
    code = mlp("LEFT['x'] = super().forward(x); return LEFT['x']") + "\nLEFT = {}\n"
    loss = (
        "extend.loss('both')(lambda logits, ids: F.cross_entropy(logits, ids, reduction='none') + LEFT['x']{}.mean())"
    )
    settings = {"model.mlp": "mine", "train.loss": "both", "train.steps": 1}
    train("detached", plugin(code + loss.format(".detach()")) | settings)
    with pytest.raises(InputError, match=r"would give it none.*extend\.add_loss"):
        train("attached", plugin(code + loss.format("")) | settings)


def test_a_module_may_read_the_step_and_draw_from_any_generator(train, plugin):
    body = "extend.log(at=extend.current_step()); return super().forward(x) * extend.current_step() * random.random()"
    norm = "\nextend.norm('hf')(lambda hidden_size, eps=1e-6: nn.RMSNorm(hidden_size, eps))"
    settings = plugin("import random" + mlp(body) + norm) | {"model.mlp": "mine", "model.norm": "hf", "train.steps": 3}
    one, two = train("one", settings), train("two", settings | {"parallel.activation_checkpointing": "all"}, ranks=2)
    assert bits(one) == bits(two) and [line["at"] for line in one.metrics] == [1, 2, 3]
    assert api.load(one.path).model.step == 3


def test_a_mask_of_ones_own_counts_its_pairs(tiny, plugin):
    masks = {"is_causal=True": 136, "attn_mask=torch.eye(x.shape[1], dtype=torch.bool)": 16}
    codes = [ATTENTION.replace("is_causal={}", mask) for mask in masks]
    causal, own = (api.plan(tiny, plugin(code) | {"model.attention": "mine"}).flops for code in codes)
    assert causal - own == 60 * 2 * 12 * 16 * (136 - 16)  # sequences, layers, FLOPs for each pair and feature, features


def test_an_error_shows_the_users_line_and_the_mended_file_begins_again(train, plugin, tmp_path):
    broken = mlp("return x if extend.current_step() != 2 else x.no_such_thing")
    with pytest.raises(RunError, match=r'(?s)no_such_thing.*ideas\.py", line 12, in forward'):
        train("run", plugin(broken) | {"model.mlp": "mine"})
    mended = plugin(mlp("return super().forward(x)", "self.new = nn.Parameter(torch.ones(1))")) | {"model.mlp": "mine"}
    assert bits(train("run", mended)) == bits(train("fresh", mended))


def test_a_plugins_optimizer_leaves_an_export_to_transformers_own_class(train, tmp_path):
    run = train("lion", {"plugins": [str(FOLDER / "lion.py")], "optim.name": "lion"}, stop_at=1)
    assert api.export(run.path, tmp_path / "out")[0].max_abs_diff < 1e-4
    assert not list((tmp_path / "out").glob("*.py"))


@pytest.mark.slow
def test_plugin_blocks_compile_and_keep_their_bits(train, plugin):
    files = [str(FOLDER / f"{name}.py") for name in ("gated_attention", "sine_mlp", "auxiliary_loss")]
    settings = {"plugins": files, "model.attention": "gated", "model.mlp": "sine", "model.block": "quiet"}
    eager, compiled = train("eager", settings), settings | {"runtime.compile": True, "probes.every": 2}
    one = train("one", compiled)
    assert bits(one) == bits(train("two", compiled | {"parallel.activation_checkpointing": "all"}, ranks=2))
    for ours, theirs in zip(one.metrics, eager.metrics, strict=True):
        assert all(ours[key] == pytest.approx(theirs[key], rel=1e-4) for key in ("loss", "aux_loss", "update_rms"))
