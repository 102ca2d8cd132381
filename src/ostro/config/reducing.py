"""The grid of the exact gradient sum, and when a new run takes that sum."""

from ostro.config.recipe import Recipe

GRID_BITS = 48  # a gradient is rounded to a multiple of 2 to the minus this
RANGE_BITS = 14  # and a step's may reach 2 to this, which leaves an int64 a bit to spare
MIN_EPS = 1e-11  # Adam divides by no less than its eps, so rounding then moves an update by about a ten-thousandth
MIN_MICRO_BATCHES = {"cpu": 8, "cuda": 9}  # on GPUs, more than one machine has ranks
MIN_CPU_TOKENS = 2048  # in a micro-batch, for the rounding to take about a hundredth of its time


def automatic_reduce(recipe: Recipe, device: str, micro_batch_size: int, compiled: bool) -> str:
    """`exact` where it is no slower. The number of ranks has no say, since the choice decides the bits."""
    if recipe.optim.eps < MIN_EPS:
        return "ordered"
    accumulates = recipe.train.batch_size // micro_batch_size >= MIN_MICRO_BATCHES[device]
    is_cheap = compiled if device == "cuda" else micro_batch_size * recipe.data.seq_len >= MIN_CPU_TOKENS
    return "exact" if recipe.parallel.replicas > 1 or (accumulates and is_cheap) else "ordered"
