"""Loads an objective's frozen models onto the ranks, sharded if the model that trains is."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from ostro.config.recipe import ParallelSection, ResolvedRecipe
from ostro.errors import InputError
from ostro.model.loss import LossSettings
from ostro.model.objective import Batch, ModelView, Objective
from ostro.model.transformer import Transformer
from ostro.model.weights import filled
from ostro.ops.kernels import use_kernels
from ostro.parallel.layout import Buffers, Layout
from ostro.runs.folder import RunFolder
from ostro.setup.models import Model, open_model
from ostro.setup.objectives import frozen_in, pin_of
from ostro.specs import spec_of


def load_frozen(objective: Objective, recipe: ResolvedRecipe, layout: Layout, sharding: ParallelSection) -> None:
    """Give each `Frozen` its model. Every rank that has the objective must call it."""
    frozen = [each for _, each in frozen_in(objective)]
    named = {each.location: open_model(each.location, checked=True) for each in frozen if each.location}
    if pin_of(list(named.values())) != recipe.pins.frozen:
        raise InputError(f"The weights of {' or '.join(named)} are not those that the run began with. Put those back.")
    for each in frozen:
        source = named[each.location] if each.location else _start_of(RunFolder(recipe.run_dir or ""))
        model = _loaded(source, layout, sharding)
        planned = layout.model.planned
        if source.architecture == recipe.model.architecture and not (recipe.runtime.compile or planned.is_fp8):
            use_kernels(model, replace(planned, fallback=None))  # so that equal weights give equal results
        each.view = partial(_view_of, model)


def _start_of(run: RunFolder) -> Model:
    checkpoint = run.checkpoints.at(run.timeline.origin.step)
    if not checkpoint.path.exists():
        raise InputError(f"{checkpoint.path} is the objective's reference, and is gone. Restore it.")
    return open_model(checkpoint.path)


def _loaded(source: Model, layout: Layout, sharding: ParallelSection) -> Transformer:
    model = spec_of(source.architecture).for_inference(layout.model.precision).requires_grad_(False).eval()
    model.step = source.totals["step"] if source.architecture.plugin_parts else None
    if sharding.shard == "none" or sharding.ranks_per_model > 1 or layout.world.size == sharding.replicas:
        for parameter in model.blocks.parameters():
            parameter.data = parameter.data.to(model.block_precision)
        return filled(model, source.weights, layout.device)
    from torch.distributed.fsdp import register_fsdp_forward_method

    from ostro.parallel.fsdp import FSDP

    buffers = Buffers(model, layout.world, layout.device)
    sharded = FSDP(model, layout.world, layout.device, sharding, None)
    register_fsdp_forward_method(model, "trunk")
    sharded.buffers = buffers
    sharded.load(source.weights)
    return model


def _view_of(model: Transformer) -> ModelView:
    def trunk(batch: Batch, _: object) -> tuple[Tensor, Tensor]:
        return model.trunk(batch.inputs, batch.starts)

    return ModelView(model.config, trunk, model.kernels, model.head_settings, LossSettings(1.0))
