import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from ostro.api import InputError
from ostro.config.architecture import derive_sizes, override
from ostro.config.presets import PRESETS
from ostro.model import cost
from ostro.model.auxiliary import collecting
from ostro.model.experts import Router, TopK
from ostro.model.loss import LossSettings
from ostro.model.weights import initial_weights
from ostro.ops.grouped_matmul import mix
from ostro.ops.kernels import load_backend
from ostro.specs import spec_of
from tests.models import random_ids

SMALL = {"layers": 2, "width": 32, "heads": 4, "vocab_size": 301, "context": 32}


def small(preset="olmoe-1b-7b", **changes):
    return derive_sizes(override(PRESETS[preset], SMALL | changes))


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
@pytest.mark.parametrize("kernel", ["reference", "loop", "torch"])
def test_the_kernels_give_every_experts_weighted_sum_and_its_gradients(kernel, activation):
    """Expert 3 gets no token, and a choice of 5 is of an expert that lies elsewhere."""
    torch.manual_seed(0)
    chosen = torch.tensor([0, 1, 2, 4, 5])[torch.rand(40, 5).argsort()[:, :3]].sort().values
    shapes = [(40, 16), (40, 3), *[(5, 8, 16)] * (2 if activation == "swiglu" else 1), (5, 16, 8)]
    x, weights, *matrices = leaves = [(0.3 * torch.randn(shape)).requires_grad_() for shape in shapes]
    first, *others = (torch.einsum("nd,efd->nef", x, matrix) for matrix in matrices[:-1])
    hidden = F.silu(first) * others[0] if others else first.relu().square()
    expected = torch.einsum(
        "nef,edf,ne->nd", hidden, matrices[-1], torch.zeros(40, 6).scatter(1, chosen, weights)[:, :5]
    )
    found, outer = (
        mix(load_backend("grouped_matmul", kernel), x, weights, chosen, matrices, activation),
        torch.randn(40, 16),
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, outer) for each in (found, expected)))


def test_a_tie_goes_to_the_lower_expert():
    assert TopK(2)(torch.tensor([[1.0, 2, 1, 1], [0, 0, 0, 0], [0, 3, 3, 3]])).tolist() == [[0, 1], [0, 1], [1, 2]]


def test_the_routing_losses_are_transformers():
    from transformers.models.olmoe.modeling_olmoe import load_balancing_loss_func
    from transformers.models.switch_transformers.modeling_switch_transformers import router_z_loss_func

    torch.manual_seed(0)
    router, x = (
        Router(small(experts=6, experts_per_token=2, balance_weight=0.5, router_z_loss=0.25)),
        torch.randn(2, 9, 32),
    )
    losses = {name: value for name, value, is_loss in collecting(router, 30 * x)[1] if is_loss}
    logits = F.linear(30 * x, router.weight)
    # Theirs is k when the load is even, and ours is each of the two layers' share of a mean.
    expected = {
        "balance_loss": 0.5 / 2 * load_balancing_loss_func((logits.flatten(0, 1),), 6, 2) / 2,
        "router_z_loss": 0.25 / 2 * router_z_loss_func(logits),
    }
    torch.testing.assert_close(losses, expected)
    gradients = [torch.autograd.grad(sum(each.values()), router.weight) for each in (losses, expected)]
    torch.testing.assert_close(*gradients)


def test_a_bias_steers_the_choice_and_not_the_weights():
    router = Router(small(experts=4, experts_per_token=1, router="sigmoid", balance="bias")).bfloat16()
    router.bias = torch.tensor([0.0, 0, 1, 0])
    x = torch.randn(1, 5, 32).bfloat16()
    gates, chosen = router(x)
    assert chosen.unique().tolist() == [2] and gates.count_nonzero() == 5
    torch.testing.assert_close(gates[..., 2], (x.float() @ router.weight[2].float()).sigmoid())


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("qwen1.5-moe-a2.7b", {"dense_layers": 1}),
        ("granite-3.1-1b-a400m", {}),
        ("olmoe-1b-7b", {"heads": 4, "kv_heads": 2}),
        ("gpt2-small", {"experts": 4, "shared_expert_width": 8}),
        ("olmo-2-1b", {}),
    ],
    ids=str,
)
def test_parameters_and_flops_are_those_that_torch_counts(preset, changes):
    config, ids = small(preset, **changes), random_ids(1, 8)
    model = spec_of(config).build(initial_weights(config, 0))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(ids).sum().backward()
    whole_squares = 12 * 8 * 8 * config.heads * config.head_size * config.layers
    assert counter.get_total_flops() == cost.weight_flops(config, 8) + whole_squares
    assert cost.parameters(config) == sum(parameter.numel() for parameter in model.parameters())
    assert model.loss(ids, ids, None, LossSettings(1.0))[1].mean().item() == pytest.approx(math.log(301), rel=0.3)


@pytest.mark.parametrize(
    ("preset", "billions"),
    [("mixtral-8x7b", (46.7, 12.9)), ("olmoe-1b-7b", (6.9, 1.3)), ("qwen1.5-moe-a2.7b", (14.3, 2.7))],
)
def test_active_parameters_are_the_published_ones(preset, billions):
    config = derive_sizes(PRESETS[preset])
    assert (round(cost.parameters(config) / 1e9, 1), round(cost.active_parameters(config) / 1e9, 1)) == billions


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"experts_per_token": 4}, "experts_per_token has no effect in a dense model"),
        ({"experts": 1}, "exceeds"),
        ({"experts": 4, "dense_layers": 12}, "leaves none"),
        ({"experts": 4, "dense_layers": [12]}, "beyond the last"),
        ({"experts": 4, "shared_expert_gate": True}, "shared_expert_width"),
        ({"experts": 4, "balance": "bias", "balance_weight": 1}, "unless model.balance is loss"),
        ({"positions": "rope", "rope_local_base": 5}, "without model.window"),
        ({"positions": "rope", "rope_scaling": {"kind": "linear", "factor": 2, "beta_fast": 3}}, "yarn"),
    ],
    ids=str,
)
def test_keys_that_do_not_fit_are_refused(values, named):
    with pytest.raises(InputError, match=named):
        derive_sizes(values)


def test_a_mixtures_preset_can_be_made_dense():
    assert small("qwen1.5-moe-a2.7b", experts=0).expert_layers == []
