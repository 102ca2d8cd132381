"""The table, the check of each back end against its reference, and the plan that a run keeps."""

import sys
from types import SimpleNamespace

import pytest
import torch

from ostro import api
from ostro.api import InputError, load_recipe
from ostro.ops import attention, plan
from ostro.ops.check import examine
from ostro.ops.kernels import load_backend
from ostro.ops.plan import BACKENDS, Backend, Hardware, runnable
from ostro.setup import tuning
from ostro.setup.resolving import resolve, resolve_model
from ostro.setup.tuning import local_hardware
from tests.support import RunFolder, bits

H100, T4 = Hardware("cuda", 80 * 2**30, (9, 0)), Hardware("cuda", 16 * 2**30, (7, 5))
ZEN5 = Hardware("cpu", 2**34, cpu_flags=frozenset({"avx512_bf16"}))
AMX, AVX2 = Hardware("cpu", 2**34, cpu_flags=frozenset({"avx512_bf16", "amx_bf16"})), Hardware("cpu", 2**34)
CPU = torch.device("cpu")
needs_a_compiler = pytest.mark.skipif(not plan.cxx_compiler(), reason="needs a C++ compiler")


def planned(name, hardware, overrides=()):
    recipe = resolve_model(load_recipe(name, overrides), None if isinstance(name, str) else 1000)
    hardware = hardware or local_hardware(recipe)
    return resolve(recipe, hardware)


@pytest.mark.parametrize(
    ("installed", "overrides", "expected"),
    [
        ([], {}, "flex"),
        (["cudnn"], {}, "cudnn"),
        (["cudnn", "flash_attn.cute"], {}, "flash4"),
        (["cudnn", "flash_attn.cute", "flash_attn_interface"], {"model.window": 128}, "flash3"),
        (["cudnn"], {"model.window": 128}, "flex"),
        (["cudnn"], {"data.seq_len": 32768, "model.context": 32768}, "flex"),
        (["flash_attn_interface"], {"data.mask_documents": True}, "flex"),
        (["flash_attn_interface"], {"model.dropout": 0.1}, "sdpa"),
        ([], {"runtime.compile": False}, "sdpa"),
    ],
)
def test_a_gpus_attention_is_the_fastest_that_can_run(monkeypatch, installed, overrides, expected):
    monkeypatch.setattr(plan, "is_installed", installed.__contains__)
    assert planned("llama-1b", H100, overrides).runtime.kernels["attention"] == expected


def test_a_micro_batch_fills_the_card_whatever_changes_no_bit():
    def size(name, hardware, overrides=()):
        return planned(name, hardware, overrides).train.micro_batch_size

    idle = {"parallel.activation_checkpointing": "all", "probes.every": 0, "parallel.shard": "full"}
    assert size("llama-1b", H100) == size("llama-1b", H100, idle) == 4 > size("llama-1b", T4)
    assert size("gpt2-small", H100) == size("gpt2-small", Hardware("cuda", 81559 * 2**20, (9, 0))) == 32
    for name in ("gpt2-small", "llama-1b"):
        assert 0.15 < api.plan(name).memory_per_rank["total"] / H100.memory < 0.9


@needs_a_compiler
def test_a_cpu_takes_bf16_and_the_compiler_by_its_instructions_and_the_step_alone():
    def chosen(hardware, **overrides):
        recipe = planned("gpt2-small", hardware, {"model.dropout": 0} | overrides)
        return recipe.train.precision, recipe.runtime.compile, recipe.runtime.kernels["attention"]

    assert chosen(ZEN5) == chosen(ZEN5, **{"train.steps": 1}) == ("bf16", True, "avx512")
    assert (chosen(AMX), chosen(AVX2)) == (("bf16", True, "sdpa"), ("fp32", True, "sdpa"))
    tiny = {"model": {"layers": 1, "width": 24, "vocab_size": 300}, "train.batch_size": 2, "data.seq_len": 64}
    assert chosen(ZEN5, **tiny) == ("fp32", False, "sdpa")


def test_a_cpu_without_a_compiler_stays_eager(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    recipe = planned("gpt2-small", ZEN5)
    assert recipe.runtime.compile is False
    assert all(BACKENDS[operation][name].is_plain for operation, name in recipe.runtime.kernels.items())


SMALL = {"model": {"preset": "llama-2-7b", "layers": 2, "width": 96, "heads": 6, "kv_heads": 2, "context": 192}}
COMMON = {"data.seq_len": 192, "train.batch_size": 2, "train.micro_batch_size": 2, "runtime.compile": True}
COMMON |= {"runtime.device": "cpu", "train.precision": "bf16"}
SHAPES = {
    "plain": {"train.z_loss": 0.01, "optim.name": "muon"},
    "masks": {"model.window": 70, "model.window_layers": [0], "data.mask_documents": True, "model.head_size": 80},
    "caps": {"model.attention_cap": 2, "model.logit_cap": 3, "train.precision": "fp32", "parallel.reduce": "exact"},
    "experts": {"model.experts": 6, "model.expert_width": 80, "model.vocab_size": 4100, "model.head_size": 64},
    "fp8": {"train.precision": "fp8", "model.width": 72, "model.head_size": 20},
    "fp16": {"train.precision": "fp16"},
}


@pytest.mark.parametrize("stance", ["force_eager", pytest.param("default", marks=pytest.mark.slow)])
@pytest.mark.parametrize("shapes", SHAPES)
def test_every_back_end_that_runs_here_passes_its_check(shapes, stance):
    recipe = planned(SMALL, None, COMMON | SHAPES[shapes])
    torch.compiler.reset()
    with torch.compiler.set_stance(stance):
        for operation in BACKENDS:
            for name in runnable(operation, recipe, local_hardware(recipe)):
                assert examine(operation, name, recipe, CPU).fault is None, (operation, name)


def _reads_unwritten_memory(q, k, v, mask, settings):
    out = attention.sdpa(q, k, v, mask, settings)
    return out + 0 * torch.empty_like(out)


def _wrong_gradient(q, k, v, mask, settings):
    return attention.sdpa(q, 1.1 * k - 0.1 * k.detach(), v, mask, settings)


PLANTED = {
    "wrong": (lambda *inputs: 1.05 * attention.sdpa(*inputs), "is off by 5.0e-02"),
    "wrong-gradient": (_wrong_gradient, "is off by 1.0e-01"),
    "no-window": (lambda q, k, v, _, settings: attention.sdpa(q, k, v, None, settings), "is off by"),
    "varying": (lambda *inputs: attention.sdpa(*inputs) * (1 + 1e-6 * torch.rand(())), "other bits the second time"),
    "raising": (lambda *_: 1 / 0, "failed with ZeroDivisionError"),
}


@pytest.fixture
def plant(monkeypatch):
    """Puts an attention back end at the top of the table, as a new one is added: by a kernel and a line."""

    def add(name, attend):
        monkeypatch.setattr(attention, "PLANTED", attention.Kernel(attend), raising=False)
        monkeypatch.setitem(BACKENDS, "attention", {name: Backend("attention:PLANTED")} | BACKENDS["attention"])
        load_backend.cache_clear()

    yield add
    load_backend.cache_clear()


@pytest.mark.parametrize("name", PLANTED)
def test_a_faulty_back_end_is_passed_over_or_if_named_refused(train, plant, caplog, name):
    clean = train("clean", {"model.window": 5})
    plant(name, PLANTED[name][0])
    run = train("auto", {"model.window": 5})
    assert run.recipe.runtime.kernels["attention"] == "sdpa" and bits(run) == bits(clean)
    assert f"attention kernel {name} " in caplog.text and PLANTED[name][1] in caplog.text
    with pytest.raises(InputError, match=PLANTED[name][1]):
        train("named", {"model.window": 5, "runtime.kernels.attention": name})


def test_a_back_end_that_reads_unwritten_memory_is_caught(plant):
    plant("unwritten", _reads_unwritten_memory)
    assert examine("attention", "unwritten", planned(SMALL, None, COMMON), CPU).fault


def test_a_sound_new_back_end_is_taken_and_kept_and_missed(train, plant, monkeypatch):
    plain = train("plain")
    plant("new", attention.reference)
    whole = train("whole")
    assert whole.recipe.runtime.kernels["attention"] == "new" and bits(whole) != bits(plain)
    assert bits(train("plain")) == bits(plain) and train("plain").recipe.runtime.kernels["attention"] == "sdpa"
    stopped = train("stopped", stop_at=3)
    lacks = Backend("attention:PLANTED", (plan.Need("a unicorn", lambda *_: False),))
    with monkeypatch.context() as elsewhere:
        elsewhere.setitem(BACKENDS["attention"], "new", lacks)
        with pytest.raises(InputError, match="attention=new needs a unicorn"):
            train("stopped")
        assert bits(train("whole")) == bits(whole)  # which has nothing left to train
        with pytest.raises(InputError, match="needs a unicorn"):
            api.replay(whole.path, 2, nproc=1)
        assert train("fork", {"fork.from": str(stopped.path)}).recipe.runtime.kernels["attention"] == "sdpa"
    assert bits(train("stopped")) == bits(whole)


def test_the_reference_plan_trains_alike_and_is_kept_by_a_resume_a_fork_and_a_copy(train, tmp_path):
    auto, stopped = train("auto"), train("plain", {"runtime.kernels": "reference"}, stop_at=3)
    assert set(stopped.recipe.runtime.kernels.values()) == {"reference"}
    with pytest.raises(InputError, match=r"runtime\.kernels\.attention: reference -> sdpa"):
        train("plain", {"runtime.kernels.attention": "sdpa"})
    fork, plain = train("fork", {"fork.from": str(stopped.path)}), train("plain", ranks=2)
    assert bits(fork) == bits(plain)[3:] != bits(auto)[3:]
    assert [m["loss"] for m in plain.metrics] == pytest.approx([m["loss"] for m in auto.metrics], rel=1e-5)
    anew = train("anew", {"fork.from": str(stopped.path), "fork.step": 3, "runtime.kernels": "auto"})
    assert anew.recipe.runtime.kernels == auto.recipe.runtime.kernels
    copy = api.train(plain.path / "recipe.yaml", {"run_dir": tmp_path / "copy"}, nproc=1)
    assert copy.fingerprint == plain.metrics.last()["fingerprint"]


def test_a_resolved_plan_gives_way_to_what_it_was_chosen_for(train, tmp_path):
    run, long = train(stop_at=0), {"data.seq_len": 600, "model.context": 600, "data.mask_documents": True}
    assert load_recipe(run.path, {"optim.lr": 1}).runtime.kernels == run.recipe.runtime.kernels
    assert load_recipe(run.path, long).runtime.kernels == "auto"
    assert load_recipe(run.path, {"runtime.kernels.update": "reference"}).runtime.kernels == {"update": "reference"}
    own = {"runtime": {"kernels": run.recipe.runtime.kernels}}
    assert load_recipe(own, long).runtime.kernels == run.recipe.runtime.kernels


def test_a_sweeps_runs_have_one_precision(tiny, tmp_path, monkeypatch):
    def precisions(name, widths):
        runs = api.sweep(tiny, [f"model.width={widths}", "train.steps=1", f"run_dir={tmp_path / name}"], nproc=1).runs
        return {RunFolder(run.run_dir).recipe.train.precision for run in runs}

    monkeypatch.setattr(tuning, "precision", lambda recipe, _: "bf16" if recipe.model.width > 16 else "fp32")
    assert precisions("grown", "8,16") == precisions("grown", "32,8,16") == {"fp32"}
    assert precisions("whole", "32,8,16") == {"bf16"}


@pytest.mark.parametrize(
    ("kernels", "words"),
    [({"attention": "flash9"}, "flash3, flash4"), ({"attention": "flex"}, "needs a GPU"), ({"norm": "x"}, "norm")],
)
def test_a_kernel_that_cannot_be_is_refused(train, kernels, words):
    with pytest.raises(InputError, match=words):
        train(overrides={"runtime.kernels": kernels})


def _fa3(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, deterministic=False):
    """What FlashAttention documents: query i sees the keys from i - left to i + right."""
    assert causal and deterministic and window_size[1] <= 0
    places = torch.arange(q.shape[1])[None]
    first = (places - window_size[0]).clamp(min=0) if window_size[0] >= 0 else 0 * places
    flags = attention.dense_mask(first, q.shape[1])
    return attention.reference(q, k, v, flags, attention.Settings(softmax_scale, softcap or None))


def test_flash_attention_3_is_called_as_it_documents(monkeypatch):
    """The library needs a GPU, so this shows only the arguments."""
    monkeypatch.setitem(sys.modules, "flash_attn_interface", SimpleNamespace(flash_attn_func=_fa3))
    recipe = planned(SMALL, None, COMMON | {"model.window": 3, "model.window_layers": [0], "model.attention_cap": 2})
    assert examine("attention", "flash3", recipe, CPU).fault is None
    load_backend.cache_clear()
