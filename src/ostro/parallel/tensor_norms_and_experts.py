"""Tensor parallelism for what spans the ranks' slices: norms over all heads, and a mixture's experts."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ostro.model.experts import Experts
from ostro.model.transformer import Attention
from ostro.parallel.division import share


def split_across_heads_and_experts(model: nn.Module, mesh: DeviceMesh) -> None:
    """A norm sees every rank's heads, and gives back its own. A rank runs its own experts on every token."""
    ways = mesh.size()
    rank = mesh.get_local_rank()

    def for_a_part(spread: DTensor) -> Tensor:
        return spread.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])

    def all_heads(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return for_a_part(DTensor.from_local(inputs[0].contiguous(), mesh, [Shard(2)]))

    def own_heads(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output.chunk(ways, 2)[rank]

    def sum_input_gradients(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x, gates, chosen = inputs
        return *(for_a_part(DTensor.from_local(each, mesh, [Replicate()])) for each in (x, gates)), chosen

    def sum_outputs(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return DTensor.from_local(output, mesh, [Partial()]).redistribute(placements=[Replicate()]).to_local()

    for module in model.modules():
        if isinstance(module, Attention) and module.norms_span_heads:
            for norm in (module.q_norm, module.k_norm):
                norm.register_forward_pre_hook(all_heads)
                norm.register_forward_hook(own_heads)
        elif isinstance(module, Experts):
            module.held = share(len(module.held), ways, rank)
            module.register_forward_pre_hook(sum_input_gradients)
            module.register_forward_hook(sum_outputs)
