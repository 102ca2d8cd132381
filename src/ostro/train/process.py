"""Sets a process up for a recipe's training."""

import gc
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ostro.config.recipe import Recipe, settled
from ostro.data.batches import TrainingBatches
from ostro.runtime.determinism import repeatable
from ostro.runtime.world import World, process_group_for
from ostro.train.trainer import Trainer


@contextmanager
def open_trainer(recipe: Recipe, batches: TrainingBatches, world: World) -> Iterator[Trainer]:
    """A trainer, in a process that is set up as its recipe says."""
    device = world.device(recipe.runtime.device)
    with repeatable(device, settled(recipe.runtime.threads)), process_group_for(world, recipe.parallel.offload):
        if device.type == "cuda":
            gc.collect()  # an earlier run's model, as in a sweep
        with closing(Trainer(recipe, batches, world)) as trainer:
            yield trainer
