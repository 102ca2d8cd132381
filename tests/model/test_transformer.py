import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from ostro.config.architecture import derive_sizes, override
from ostro.config.data import IGNORED
from ostro.config.presets import PRESETS
from ostro.model import cost
from ostro.model.attention import Attend, KVCache, contexts, positions_of, rotation_at
from ostro.model.loss import LossSettings
from ostro.model.transformer import MLP
from ostro.model.weights import initial_weights, parameter_shapes
from ostro.ops import cross_entropy as chunked
from ostro.ops.kernels import PLAIN, Kernels, load_backend, use_kernels
from ostro.specs import spec_of
from tests.models import random_ids

FAMILIES = ["gpt2-small", "pythia-70m", "llama-3.2-1b", "mistral-7b-v0.1", "qwen2.5-7b", "qwen3-0.6b", "gemma-2-27b"]


def small(preset="gpt2-small", **changes):
    sizes = {"layers": 2, "width": 32, "heads": 4, "vocab_size": 301, "context": 32, "init_std": 0.2}
    window = {"window": 3} if "window" in PRESETS[preset] else {}
    return derive_sizes(override(PRESETS[preset], sizes | window | changes))


def built(config):
    return spec_of(config).build(initial_weights(config, 0))


@pytest.mark.parametrize("preset", FAMILIES)
def test_initial_weights_are_finite_and_the_same_however_rows_are_divided(preset):
    config = small(preset)
    draw, seen = initial_weights(config, 0), set()
    for name, (rows, *columns) in parameter_shapes(config).items():
        whole = draw(name, range(rows))
        assert whole.isfinite().all()
        assert torch.equal(whole, torch.cat([draw(name, part) for part in (range(rows // 2), range(rows // 2, rows))]))
        if columns:
            found = {tuple(row) for row in whole.tolist()}
            assert seen.isdisjoint(found) and len(found) == rows
            seen |= found


def test_projections_into_the_residual_stream_are_scaled_by_depth():
    draw = initial_weights(small(layers=8, width=128, init_std=0.02), 0)
    assert draw("blocks.0.mlp.up.weight", range(512)).std() == pytest.approx(0.02, rel=0.02)
    for name in ("mlp.down", "attention.out"):
        assert draw(f"blocks.3.{name}.weight", range(128)).std() == pytest.approx(0.005, rel=0.02)


@pytest.mark.parametrize("preset", FAMILIES)
@pytest.mark.parametrize("z_loss", [0, 0.1])
def test_the_chunked_loss_equals_autograd_on_all_the_logits(preset, z_loss, monkeypatch):
    monkeypatch.setitem(chunked.CHUNK_LOGITS, "cpu", 8 * 301)
    monkeypatch.setattr(chunked, "CPU_TILE", 100)
    config = small(preset, **({"logit_cap": 2} if "gemma" in preset else {}))
    ours, plain, ids, targets = built(config), built(config), random_ids(3, 11), random_ids(3, 11, seed=1)
    targets[1, 4:] = IGNORED
    total, each = ours.loss(ids, targets, None, LossSettings(0.25, z_loss))
    (3 * total).backward()
    logits = plain(ids)
    expected = F.cross_entropy(logits.mT, targets, reduction="none")
    expected_total = 0.25 * (expected.sum() + z_loss * logits.logsumexp(-1)[targets != IGNORED].square().sum())
    (3 * expected_total).backward()
    torch.testing.assert_close((total, each), (expected_total, expected))
    for mine, theirs in zip(ours.parameters(), plain.parameters()):
        torch.testing.assert_close(mine.grad, theirs.grad, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(ours.score(ids, targets), (expected, logits.argmax(-1) == targets))


def test_a_hopeless_target_has_a_finite_loss():
    x, weight = torch.tensor([[500.0]]), torch.tensor([[1.0], [-1.0]])
    assert chunked.CHUNKED.loss(x, weight, torch.tensor([1]), chunked.Head(torch.float32))[0] == 1000


@pytest.mark.parametrize("tied", [True, False])
def test_a_second_pass_allocates_nothing_the_size_of_the_logits_or_the_table(tied):
    model, ids, objective = built(small(vocab_size=20_000, tie_embeddings=tied)), random_ids(2, 32), LossSettings(1)

    def largest_allocation():
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            model.loss(ids, ids, None, objective)[0].backward()
        model.zero_grad()
        return max(event.self_cpu_memory_usage for event in profiler.events())

    assert largest_allocation() >= 20_000 * 32 * 4
    assert largest_allocation() < 20_000 * 32


@pytest.mark.parametrize("changes", [{}, {"attention_cap": 50}, {"dropout": 0.1}])
def test_scores_beyond_fp16_stay_finite(changes):
    q = torch.full((1, 4, 4, 8), 200.0, dtype=torch.float16, requires_grad=True)
    assert (q[0, 0] @ q[0, 0].T).isinf().all()
    out = Attend(small(**changes))(q, q, q / 200, None)
    out.sum().backward()
    assert out.isfinite().all() and q.grad.isfinite().all()


def test_rotary_angles_tell_late_positions_apart():
    cos, sin = rotation_at(small("llama-2-7b"), torch.tensor([[256, 257, 8191]]))
    assert cos.dtype == torch.float32
    assert sin[0, :, 0, 0].tolist() == pytest.approx([math.sin(256), math.sin(257), math.sin(8191)], abs=1e-6)


@pytest.mark.parametrize("preset", FAMILIES)
def test_a_masked_document_is_as_if_alone(preset):
    model, ids, starts = built(small(preset)), random_ids(1, 16), torch.arange(16)[None] == 7
    other = torch.cat([random_ids(1, 7, seed=5), ids[:, 7:]], 1)
    assert torch.equal(model(ids, starts)[:, 7:], model(other, starts)[:, 7:])
    torch.testing.assert_close(model(ids, starts)[:, 7:], model(ids[:, 7:]), atol=1e-4, rtol=0)
    assert not torch.equal(model(ids)[:, 7:], model(other)[:, 7:])


@pytest.mark.parametrize("preset", FAMILIES)
def test_the_cache_gives_the_logits_of_a_whole_pass(preset):
    model, ids, cache = built(small(preset)), random_ids(1, 12), [KVCache(), KVCache()]
    stepwise = torch.cat([model(part, cache=cache) for part in ids.split([5, 1, 1, 4, 1], 1)], 1)
    torch.testing.assert_close(stepwise, model(ids), atol=1e-4, rtol=0)


# The gate is 1 and -2, and the other projection 3 and -6.
BY_HAND = {
    "liglu": (3, 12),
    "reglu": (3, 0),
    "swiglu": (3 * 0.7310586, 12 * 0.1192029),
    "geglu": (3 * 0.8413447, 12 * 0.0227501),
    "geglu_tanh": (3 * 0.8411920, 12 * 0.0227012),
    "relu2": (9, 0),
}


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", BY_HAND)
def test_activations_against_values_worked_out_by_hand(name, compiled):
    mlp = MLP(derive_sizes({"width": 2, "heads": 1, "mlp_width": 2, "mlp_bias": False, "activation": name}))
    factors = {"gate.weight": 1, "up.weight": 3, "down.weight": 1}
    mlp.load_state_dict({key: factors[key] * torch.eye(2) for key in mlp.state_dict()})
    torch.compiler.reset()
    run = torch.compile(mlp, fullgraph=True) if compiled else mlp
    for shape in [(2,), (2, 1, 3, 2)] if compiled else [(2,), (3, 2), (1, 3, 2), (2, 1, 3, 2)]:
        expected = torch.tensor(BY_HAND[name], dtype=torch.float32).expand(shape)
        torch.testing.assert_close(run(torch.tensor([1.0, -2.0]).expand(shape)), expected, atol=2e-6, rtol=1e-6)


@pytest.mark.parametrize("width", [128, 768, 4096])
def test_a_gated_mlp_has_the_plain_ones_parameters(width):
    plain, gated = (cost.block_matrix_parameters(small(width=width, activation=name)) for name in ("gelu", "swiglu"))
    assert gated == pytest.approx(plain, rel=0.01)


def test_attended_pairs():
    assert (cost.attended_pairs(8, None), cost.attended_pairs(8, 3), cost.attended_pairs(8, 99)) == (36, 21, 36)
    assert cost.attention_flops(small(kv_heads=1), 8) == cost.attention_flops(small(), 8)


def test_flops_of_llama_2_7b_are_maxtexts():
    config = derive_sizes(PRESETS["llama-2-7b"])
    assert round(4 * cost.weight_flops(config, 8192) / 1e12, 2) == 1299.00
    assert round(4 * cost.attention_flops(config, 8192) / 1e12, 2) == 211.13


@pytest.mark.parametrize("preset", FAMILIES)
def test_counts_equal_torchs(preset):
    config = small(preset)
    model = built(config)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(random_ids(1, 8)).sum().backward()
    whole_squares = 12 * config.layers * 8 * 8 * config.heads * config.head_size  # which torch counts
    assert counter.get_total_flops() == cost.weight_flops(config, 8) + whole_squares
    assert cost.parameters(config) == sum(parameter.numel() for parameter in model.parameters())


def flex_kernels():
    return Kernels(load_backend("attention", "flex"))


@pytest.mark.parametrize("window", [None, 1, 128, 200])
def test_flex_attentions_tiles_are_those_that_torch_finds_from_the_whole_mask(window):
    from torch.nn.attention.flex_attention import create_block_mask, create_mask

    config = small("llama-2-7b", window=window, attention_dropout=0.1)  # under which the flags are formed whole
    starts = random_ids(3, 640, vocabulary=300) == 0
    positions = positions_of(starts.long(), starts, None)
    flags, mask = (
        contexts(config, positions, starts, None, kernels, random_ids(3, positions.shape[1]))[0].mask
        for kernels in (PLAIN, flex_kernels())
    )
    tiles = mask.tiles[0]
    assert torch.equal(create_mask(tiles.mask_mod, 3, 1, 640, 640, "cpu"), flags)
    theirs = create_block_mask(lambda row, _, query, key: flags[row, 0, query, key], 3, 1, 640, 640, "cpu")
    assert torch.equal(tiles.to_dense(), theirs.to_dense()) and not tiles.to_dense().all()
    assert torch.equal(tiles.full_kv_num_blocks, theirs.full_kv_num_blocks)


@pytest.mark.slow
def test_flex_attention_gives_the_dense_paths_logits():
    model = built(small("gemma-2-2b", head_size=16, context=300, window=150, attention_cap=2))
    ids, starts = random_ids(2, 300), random_ids(2, 300, vocabulary=100) == 0
    with torch.no_grad():
        dense, unmasked = model(ids, starts), model(ids)
        use_kernels(model, flex_kernels())
        flex = model.train()(ids, starts)
    assert 0 < (flex - dense).abs().max() < 1e-4 < (flex - unmasked).abs().max()


@pytest.mark.parametrize("really", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("cap", "z_loss"), [(None, 0), (2, 0.1)])
def test_the_compiled_loss_equals_the_eager_one(really, cap, z_loss):
    x, weight = torch.randn(2, 301, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
    targets = random_ids(1, 301).where(torch.arange(301) % 5 > 0, IGNORED)

    def results(kernel, z_loss):
        total, each = kernel.loss(x, weight, targets[0], chunked.Head(torch.float32, cap, scale=0.25, z_loss=z_loss))
        return total, each, *torch.autograd.grad(total, (x, weight))

    with torch.compiler.set_stance("default" if really else "force_eager"):
        compiled = results(chunked.COMPILED, z_loss)
    torch.testing.assert_close(compiled, results(chunked.CHUNKED, z_loss))
    assert not torch.allclose(compiled[2], results(chunked.CHUNKED, z_loss + 0.01)[2], atol=1e-4)
