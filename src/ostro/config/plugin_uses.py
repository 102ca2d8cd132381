"""Where a recipe names something that a plug-in must register."""

from collections.abc import Iterator
from typing import NamedTuple

from ostro.config.choices import Choice, is_plugin
from ostro.config.recipe import Recipe

MODEL_KINDS = ("block", "attention", "mlp", "norm")
TRAINING_KINDS = (*MODEL_KINDS, "optimizer", "schedule", "loss", "reader")  # the other kinds only watch


class Use(NamedTuple):
    kind: str
    choice: Choice
    key: str  # under which its options stand


def plugin_uses(recipe: Recipe) -> Iterator[Use]:
    named = [
        *((kind, choice, f"model.{kind}") for kind, choice in recipe.model.plugin_parts.items()),
        ("optimizer", recipe.optim.optimizer, "optim.options"),
        ("schedule", recipe.optim.schedule, "optim.schedule"),
        ("loss", recipe.train.loss, "train.loss"),
        *(("reader", each.format, "data.train.format") for each in recipe.data.train),
        *(("reader", each.format, "data.validation.format") for each in recipe.data.validation),
        *(("callback", each, "callbacks") for each in recipe.callbacks),
        *(("tracker", each, "trackers.custom") for each in recipe.trackers.custom),
        *(("task", each.choice, "eval.tasks.options") for each in recipe.eval.tasks if each.is_plugin),
    ]
    for kind, choice, key in named:
        if isinstance(choice, str | dict) and is_plugin(kind, choice):
            yield Use(kind, choice, key)
