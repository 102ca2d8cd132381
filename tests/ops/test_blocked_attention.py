import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from ostro import api
from ostro.model.attention import Attend, KVCache, contexts, positions_of
from ostro.model.loss import LossSettings
from ostro.ops import attention_blocked
from ostro.ops.attention import Mask, Settings
from tests.model.test_transformer import built, small
from tests.models import random_ids
from tests.support import bits, events

LONG = 700
CASES = {
    "window": ({"window": 40}, False),
    "wide window": ({"window": 600}, False),
    "documents": ({}, True),
    "cap": ({"attention_cap": 2}, False),
    "all": ({"window": 90, "attention_cap": 2, "kv_heads": 2}, True),
}


def starts_of(rows, length):
    return random_ids(rows, length, vocabulary=200) == 0


def by_hand(q, k, v, starts, window, scale, cap):
    """In fp64, with the whole mask."""
    places, document = torch.arange(q.shape[1]), starts.cumsum(1)
    distance = places[:, None] - places
    mask = (distance >= 0) & (distance < (window or len(places))) & (document[:, :, None] == document[:, None])
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], 2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) * scale
    scores = cap * torch.tanh(scores / cap) if cap else scores
    weights = scores.masked_fill(~mask[:, None], -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v.double()).float()


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_are_those_of_the_whole_matrix(case):
    changes, masked = CASES[case]
    config, starts = small("llama-2-7b", **{"kv_heads": 4} | changes), starts_of(2, LONG) & masked
    generator, given = torch.Generator().manual_seed(0), starts if masked else None
    q, k, v, d_out = (
        torch.randn(2, LONG, heads, 8, generator=generator).requires_grad_() for heads in (4, *[config.kv_heads] * 2, 4)
    )
    mask, attend = contexts(config, positions_of(starts, given, None), given, None)[0].mask, Attend(config)
    assert isinstance(mask, Mask)

    def results(out):
        return out, *torch.autograd.grad(out, (q, k, v), d_out)

    ours = results(attend(q, k, v, mask))
    expected = results(by_hand(q, k, v, starts, config.window, attend.scale, config.attention_cap))
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-5)
    causal = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, enable_gqa=True)
    assert not torch.allclose(ours[0], causal.transpose(1, 2), atol=1e-2)
    torch.testing.assert_close(attend.largest_scores(q, k, mask), attend.scores(q, k, mask).amax(-1).mT)


def test_a_long_prompt_after_a_cached_one():
    model, ids, cache = built(small("gemma-2-2b", window=40)), random_ids(1, LONG + 30), [KVCache(), KVCache()]
    with torch.no_grad():
        stepwise = torch.cat([model(part, cache=cache) for part in ids.split([29, LONG, 1], 1)], 1)
        torch.testing.assert_close(stepwise, model(ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["window", "documents", "cap"])
def test_nothing_of_the_length_squared_is_allocated(case):
    (changes, masked), length = CASES[case], 2048
    model, ids = built(small("llama-2-7b", layers=1, vocab_size=32, **changes)), random_ids(1, length, vocabulary=32)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        model.loss(ids, ids, starts_of(1, length) if masked else None, LossSettings(1))[0].backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profiler.events()) < length**2


def test_masked_tiles_are_skipped():
    def flops(length):
        x = torch.ones(1, length, 1, 8)
        with FlopCounterMode(display=False) as counter:
            mask = Mask((torch.arange(length)[None] - 16).clamp(min=0), length, 17)
            attention_blocked.KERNEL.attend(x, x, x, mask, Settings(1.0))
        return counter.get_total_flops()

    assert flops(2048) / flops(1024) == pytest.approx(2, rel=0.02)


SETTINGS = {"model": {"preset": "gemma-2-2b", "window": 40, "context": 600}, "data.mask_documents": True}
SETTINGS |= {"data.seq_len": 600, "train": {"steps": 2, "batch_size": 3, "micro_batch_size": 1}}


def test_the_bits_hold_on_other_ranks_and_across_a_resume(train):
    alone = train("alone", SETTINGS | {"probes.every": 1})
    train("moved", SETTINGS | {"parallel": {"shard": "full", "activation_checkpointing": "all"}}, ranks=2, stop_at=1)
    assert bits(train("moved", SETTINGS)) == bits(alone) != bits(train("other", SETTINGS | {"model.window": 39}))
    assert events(alone, "start")[0]["kernels"]["attention"] == "blocked"


@pytest.mark.slow
def test_compiled_blocks_take_it(train):
    eager, compiled = train("eager", SETTINGS), train("compiled", SETTINGS | {"runtime.compile": True})
    for key in ("loss", "grad_norm"):
        assert [m[key] for m in compiled.metrics] == pytest.approx([m[key] for m in eager.metrics], rel=1e-5)


def test_plan_counts_the_scores_only_where_they_are_kept():
    def activations(length, **model):
        recipe = {"model": {"preset": "llama-2-7b", "layers": 2, "width": 64, "heads": 2, "vocab_size": 64} | model}
        settings = {"data.seq_len": length, "runtime.device": "cpu", "train.micro_batch_size": 1}
        return api.plan(recipe, settings).memory_per_rank["activations"]

    assert activations(16384, attention_cap=2, window=128) == 2 * activations(8192, attention_cap=2, window=128)
    assert activations(16384, attention_dropout=0.1) > 3.9 * activations(8192, attention_dropout=0.1)
