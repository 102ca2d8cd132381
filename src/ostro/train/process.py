"""Sets a process up for a recipe's training."""

import gc
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ostro.config.recipe import Recipe, settled
from ostro.data.batches import TrainingBatches
from ostro.ops.portable.mode import arithmetic_of
from ostro.runtime.determinism import repeatable
from ostro.runtime.world import World, process_group_for
from ostro.setup.portable_checks import for_this_machine
from ostro.setup.ranks import fitted
from ostro.train.trainer import Trainer


@contextmanager
def open_trainer(recipe: Recipe, batches: TrainingBatches, world: World) -> Iterator[Trainer]:
    """A trainer, in a process that is set up as its recipe says."""
    recipe = fitted(for_this_machine(recipe), world.size)
    device = world.device(recipe.runtime.device)
    threads = settled(recipe.runtime.threads)
    any_operator = not recipe.model.is_built_in
    with repeatable(device, threads, any_operator), process_group_for(world, recipe.parallel.offload):
        if device.type == "cuda":
            gc.collect()  # an earlier run's model, as in a sweep
        with arithmetic_of(recipe), closing(Trainer(recipe, batches, world)) as trainer:
            yield trainer
