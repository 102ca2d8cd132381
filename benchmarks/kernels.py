"""The doctor's table of kernels, with no data and no training: `benchmarks.kernels RECIPE [KEY=VALUE ...]`."""

import sys

from ostro.config.loader import load_recipe
from ostro.config.recipe import settled
from ostro.config.timeline import Ledger
from ostro.runtime.determinism import repeatable
from ostro.runtime.world import World
from ostro.setup.resolving import resolve_model, resolve_rest
from ostro.setup.tuning import local_hardware, with_plan
from ostro.tools.doctor.examination import check_kernels

if __name__ == "__main__":
    recipe = resolve_model(load_recipe(sys.argv[1], sys.argv[2:]), None)
    hardware = local_hardware(recipe)
    recipe = with_plan(resolve_rest(recipe, hardware, Ledger()), hardware)
    with repeatable(World().device(hardware.device), settled(recipe.runtime.threads)):
        print(check_kernels(World(), recipe).measured)
