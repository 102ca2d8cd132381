"""Small models of transformers in the tiny recipe, and their runs in one process group."""

from tests.ranks import LaunchOptions, train_as_rank
from validation.small_models import small_config

# Latent attention; sinks, windows and an auxiliary loss; linear attention; fused projections.
FAMILIES = ("deepseek_v3", "gpt_oss", "qwen3_next", "phi3")


def model_of(kind, **changes):
    return {"model": {"implementation": "transformers", "config": small_config(kind) | changes}}


def train_each(world, launches):
    """Each launch is a recipe, its overrides and the step to stop at."""
    for recipe, overrides, stop_at in launches:
        train_as_rank(world, recipe, overrides, LaunchOptions(stop_at=stop_at))
