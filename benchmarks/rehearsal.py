"""One rank of a job of 64, 256 or 1,024 takes real steps on shapes alone: `python -m benchmarks.rehearsal`.

Tensors and the process group are torch's fakes. The layouts, reducers and optimizers are real, and take a GPU's
paths, but attention and the loss run the CPU's eager kernels, which `plan` is told. Every expert gets an equal load.
"""

import argparse
import tempfile
import weakref
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partialmethod
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from ostro import api
from ostro.config.recipe import ResolvedRecipe
from ostro.config.timeline import Totals
from ostro.model.loss import LossSettings
from ostro.ops.grouped_matmul import torch_grouped
from ostro.ops.kernels import load
from ostro.ops.plan import Hardware
from ostro.optim import whole_parameters
from ostro.optim.build import build_optimizer
from ostro.parallel import apply, fsdp
from ostro.parallel.norms import ParameterSums
from ostro.runtime.world import World
from ostro.setup.resolving import resolve, resolve_model, resolve_objective
from ostro.specs import spec_of
from ostro.tools.plan import Cluster, plan_run
from ostro.torch_private import DispatchMode

NODE = 8
MODELS: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": {"parallel.shard": "full"},
    "olmoe-1b-7b": {"parallel.shard": "full", "parallel.expert": NODE},
}
SETTINGS = {"data.seq_len": 4096, "train.micro_batch_size": 1, "train.steps": 1000, "train.precision": "bf16"}
SETTINGS |= {"parallel.reduce": "exact", "parallel.activation_checkpointing": "all", "probes.every": 0}
SETTINGS |= {"runtime.device": "cpu", "runtime.compile": False}


class Meter(DispatchMode):
    """Counts the bytes of live storages, and the collectives with what a ring or an all-to-all would send."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.live = self.peak = 0
        self.sent: Counter[str] = Counter()
        self.calls = 0

    def see(self, storage: Any) -> None:
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._free, id(storage))
        self.live += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.live)

    def _free(self, key: int) -> None:
        self.live -= self.sizes.pop(key)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not FakeTensor for kind in types):
            return NotImplemented
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and not tensor.is_meta:
                self.see(tensor.untyped_storage())
        if operator.namespace == "c10d":
            group = next(dist.ProcessGroup.unbox(each) for each in args if isinstance(each, torch.ScriptObject))
            size = [each.nbytes for each in tree_leaves(args) if isinstance(each, torch.Tensor)][-1]
            others, name = group.size() - 1, operator.__name__
            factor = others if "gather" in name else others / group.size() * (2 if "allreduce" in name else 1)
            self.sent[name] += int(size * factor)
            self.calls += 1
        return result


def places_of_all(shards: list[Any], world: World) -> list[list[Any]]:
    """Work out the rows that each rank would report: FSDP's within a node, and experts' over all their copies."""

    def rows(shard: Any, rank: int) -> list[int] | None:
        whole, ways, index = range(shard.shape[0]), NODE, rank % NODE
        if ".experts." in shard.name:
            ways, height = world.size // NODE, len(whole) // NODE
            whole, index = whole[rank // ways * height :][:height], rank % ways
        own = whole[index * -(-len(whole) // ways) :][: -(-len(whole) // ways)]
        assert rank != world.rank or own == shard.rows
        return [own.start, own.stop] if own else None

    return [[rows(shard, rank) for shard in shards] for rank in range(world.size)]


def recipe_for(model: str, optimizer: str, ranks: int) -> ResolvedRecipe:
    settings = SETTINGS | MODELS[model] | {"optim.name": optimizer, "train.batch_size": ranks}
    settings |= {"parallel.replicas": ranks // NODE, "run_dir": tempfile.gettempdir()}
    recipe = resolve_objective(resolve_model(api.load_recipe({"model": {"preset": model}}, settings), None), None)
    return resolve(recipe, Hardware("cpu", 2**50, None), Totals())


def rehearse(recipe: ResolvedRecipe, ranks: int, rank: int = 0) -> Meter:
    """Take two steps of one micro-batch for each rank, and return the second's counts."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    world, meter, resize = World(rank, ranks), Meter(), torch.UntypedStorage.resize_
    model, kernels = spec_of(recipe.model.architecture).skeleton(torch.bfloat16), load(recipe.runtime.kernels)
    kernels = replace(kernels, grouped_matmul=torch_grouped)
    pairs = recipe.data.seq_len * recipe.model.experts_per_token // NODE  # that go to each peer
    spread = torch.Tensor.repeat_interleave

    def resized(storage: Any, size: int) -> None:  # by FSDP, which no dispatch mode sees
        resize(storage, size)
        meter.see(storage)

    with ExitStack() as stack:
        stack.enter_context(patch.object(FakeTensor, "tolist", lambda _: [[pairs] * NODE] * 2))
        stack.enter_context(patch.object(FakeTensor, "repeat_interleave", partialmethod(spread, output_size=pairs)))
        for module, name in ((fsdp, "device_mesh"), (apply, "expert_groups")):  # whose tensors are lists of ranks
            stack.enter_context(patch.object(module, name, unset_fake_temporarily()(getattr(module, name))))
        stack.callback(dist.destroy_process_group)
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(meter)
        stack.enter_context(patch.object(FakeTensor, "is_cpu", False))
        stack.enter_context(patch.object(torch.UntypedStorage, "resize_", resized))
        stack.enter_context(patch.object(whole_parameters, "places_of_all", places_of_all))
        layout = apply.parallelize(model, world, torch.device("cpu"), recipe.parallel, kernels=kernels)
        optimizer = build_optimizer(recipe, layout)
        sums = ParameterSums(layout.shards, world, kernels.update)
        ids = torch.zeros(1, recipe.data.seq_len, dtype=torch.long)

        def forward(*_: object) -> torch.Tensor:
            model.auxiliary.begin_pass(1.0, ids.numel())
            settings = LossSettings(1.0, 0.0, layout.workspace(), None, model.auxiliary, ids.numel(), True)
            return layout.model.train().loss(ids, ids, None, settings, 0, {})[0]

        for step in (1, 2):
            meter.sent, meter.calls = Counter(), 0
            model.auxiliary.clear()
            layout.run([(rank, True)], ranks, forward, False, 1.0)
            sums.gradient_norms()
            layout.sync_compute_weights(optimizer.update(step, 1e-3, 1.0))
    return meter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--optimizers", nargs="+", default=["adamw", "muon"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[64, 256, 1024])
    options = parser.parse_args()
    print("| Model | Optimizer | Ranks | Peak GiB | `plan` | GB sent | `plan` | Collectives |\n" + "|---" * 8 + "|")
    for model, optimizer, ranks in product(options.models, options.optimizers, options.ranks):
        recipe = recipe_for(model, optimizer, ranks)
        planned, meter = (
            plan_run(recipe, Totals(), Cluster(ranks, "h100", 0.4, NODE, 400, 3600)),
            rehearse(recipe, ranks),
        )
        memory = [f"{each / 2**30:.1f}" for each in (meter.peak, planned.memory_per_rank["total"])]
        sent = [f"{sum(each.values()) / 1e9:.1f}" for each in (meter.sent, planned.bytes_per_step)]
        print(f"| {model} | {optimizer} | {ranks:,} | {' | '.join([*memory, *sent])} | {meter.calls} |", flush=True)


if __name__ == "__main__":
    main()
