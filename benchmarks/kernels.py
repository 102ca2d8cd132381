"""The doctor's table of kernels, with no data and no training: `benchmarks.kernels RECIPE [KEY=VALUE ...]`."""

import sys

from ostro.config.loader import load_recipe
from ostro.runtime.determinism import repeatable
from ostro.runtime.world import World
from ostro.setup.resolving import resolve, resolve_model
from ostro.setup.tuning import local_hardware
from ostro.tools.doctor.examination import check_kernels

if __name__ == "__main__":
    recipe = resolve_model(load_recipe(sys.argv[1], sys.argv[2:]), None)
    hardware = local_hardware(recipe)
    recipe = resolve(recipe, hardware)
    with repeatable(World().device(hardware.device), recipe.runtime.threads):
        print(check_kernels(World(), recipe).measured)
