import numpy as np
import pytest
import torch

from ostro.config.recipe import OptimSection
from ostro.ops.update import Compiled, Fused
from ostro.optim import whole_parameters
from ostro.optim.base import Parameter, Settings
from ostro.optim.muon import Muon
from ostro.parallel.layout import Shard
from tests.ranks import World, on_ranks
from tests.support import LLAMA, bits

MUON = {"optim.name": "muon"}


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shape", [(24, 96), (96, 24)])
@pytest.mark.parametrize("scale", [1e-36, 1e-26, 1e-12, 1, 1e12, 1e30])
@pytest.mark.parametrize("kernel", [Fused, Compiled])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(kernel, shape, scale):
    def orthogonalise(matrix):
        """Beside another, of which it must know nothing."""
        return kernel.orthogonalise(torch.stack([matrix, random(*shape, seed=1)]), torch.float32)[0]

    matrix = random(*shape)
    u, _, vt = np.linalg.svd(matrix.numpy(), full_matrices=False)
    core = u.T @ orthogonalise(matrix * scale).numpy() @ vt.T
    assert core.diagonal().min() > 0.65 and core.diagonal().max() < 1.25
    assert np.abs(core - np.diag(core.diagonal())).max() < 1e-4
    assert not orthogonalise(matrix * 0).any()


def gap_to_torchs(nesterov):
    """Relative to how far the weights moved. torch orthogonalises in bf16."""
    start = random(48, 32)
    shard = Shard("blocks.0.w", (48, 32), range(48), start.clone(), torch.empty(48, 32), range(48))
    ours, theirs = (
        Muon([Parameter(shard, Settings(0.1, is_matrix=True))], OptimSection(name="muon"), World()),
        torch.nn.Parameter(start.clone()),
    )
    reference = torch.optim.Muon([theirs], 0.05, weight_decay=0.1, nesterov=nesterov, adjust_lr_fn="match_rms_adamw")
    for number in range(1, 6):
        theirs.grad = shard.gradient.copy_(random(48, 32, seed=number)) / number
        ours.update(number, 0.05, 1 / number)
        reference.step()
    return (shard.weight - theirs).norm() / (start - theirs).norm()


def test_updates_agree_with_torchs_muon():
    assert gap_to_torchs(nesterov=True) < 0.02 < gap_to_torchs(nesterov=False)


def test_only_the_blocks_matrices_leave_adamw(train):
    adam, muon = (train(name, {"optim.name": name}, stop_at=1).checkpoints.at(1) for name in ("adamw", "muon"))
    moments = {
        name for entry in muon.manifest["files"].values() if entry["slot"] == "second_moment" for name in entry["rows"]
    }
    for name, shape in muon.manifest["shapes"].items():
        same = torch.equal(*(each.source()(name, range(shape[0])) for each in (adam, muon)))
        assert same == (name in moments) == (len(shape) == 1 or name.startswith("embedding"))


def test_any_ranks_sharding_and_resume_give_one_run(train):
    settings = MUON | LLAMA | {"probes.every": 2}
    train("moved", settings | {"parallel.shard": "full"}, ranks=3, stop_at=2)
    train("moved", settings | {"parallel.shard": "none"}, ranks=2, stop_at=4)
    assert bits(train("moved", settings)) == bits(train("alone", settings)) != bits(train("adamw", LLAMA))


def transposed_in_small_groups(world):
    whole_parameters.ELEMENTS_AT_ONCE, wholes, seen = 20, [random(size, size, seed=size) for size in (2, 5, 3, 7)], []
    spans = [range(len(whole))[2 * world.rank :][: 2 if world.rank < 2 else None] for whole in wholes]
    parts = [whole[span.start : span.stop].clone() for whole, span in zip(wholes, spans)]
    shards = [Shard("w", tuple(w.shape), span, part, part, True) for w, span, part in zip(wholes, spans, parts)]
    results = whole_parameters.GatheredParameters(shards, world).apply(
        parts.__getitem__, lambda _, batch: [seen.append(len(m)) or m.T for m in batch]
    )
    assert [n for n, part in results if torch.equal(part, wholes[n].T[spans[n]])] == [n for n in range(4) if spans[n]]
    return seen


def test_each_matrix_is_whole_on_exactly_one_rank():
    seen = on_ranks(3, transposed_in_small_groups)
    assert sorted(size for rank in seen for size in rank) == [2, 3, 5, 7] and all(seen)
