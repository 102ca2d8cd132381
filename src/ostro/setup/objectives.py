"""Resolves `train.objective`: builds it, pins its frozen models, and finds by a dry run what it needs."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import ostro.evals.rewards
import ostro.model.post_training  # noqa: F401 (these two register the built-in parts)
from ostro.config.architecture import Architecture
from ostro.config.fields import name_of, options_of
from ostro.config.recipe import Demands, Recipe
from ostro.data.corpus import Corpus
from ostro.data.fields import RecordFields
from ostro.data.tokenizer import Tokenizer
from ostro.errors import InputError
from ostro.files import digest
from ostro.hub import pin
from ostro.model import cost, plugin_modules
from ostro.model.auxiliary import set_current_step
from ostro.model.loss import LossSettings
from ostro.model.objective import Batch, Frozen, ModelView, Objective
from ostro.model.plugin_modules import construct_seeded, plugin_module, seeded
from ostro.ops.cross_entropy import Head
from ostro.ops.kernels import PLAIN
from ostro.plugins.registry import bound, typed_options
from ostro.runs.folder import RunFolder
from ostro.runtime.determinism import torch_defaults
from ostro.setup.models import Model, open_model, still_names, tokenizer_of, weights_hash
from ostro.specs.built_in import parameter_count

TRIED_LENGTH = 16  # and twice that; FLOPs at the run's length follow from the two


def build_objective(recipe: Recipe) -> Objective:
    """Build a recipe's objective on the meta device."""
    with torch.device("meta"):
        objective = plugin_module("objective", recipe.model.architecture, choice=recipe.train.objective)
    if not isinstance(objective, Objective):
        raise InputError(f"The objective {name_of(recipe.train.objective or '')} should subclass extend.Objective.")
    return objective


def frozen_in(objective: nn.Module) -> Iterator[tuple[str, Frozen]]:
    """Yield an objective's frozen models, each with the attribute that holds it."""
    for module in objective.modules():
        for name, value in vars(module).items():
            held = value if isinstance(value, list) else [value]
            yield from ((name, each) for each in held if isinstance(each, Frozen))


def pin_of(models: list[Model]) -> str | None:
    return digest(list(map(weights_hash, models)))[:16] if models else None


def resolve(recipe: Recipe, earlier: RunFolder | None, is_fork: bool) -> Recipe:
    """Pin the frozen models, measure the demands, and tell the data what its records are."""
    assert recipe.train.objective
    recipe = recipe.with_values({"train.objective": _pinned_choice(recipe, earlier, is_fork)})
    objective = build_objective(recipe)
    _refuse_what_cannot_be(recipe, objective)
    models = {each.location: open_model(each.location) for _, each in frozen_in(objective) if each.location}
    found = pin_of(list(models.values()))
    if recipe.pins.frozen not in (None, found):
        raise InputError(
            f"The weights of {' or '.join(models)} are not those that the run began with. Put those back, or in a new "
            "run take these with pins.frozen=null."
        )
    values: dict[str, Any] = {"pins.frozen": found, "train.demands": _measure(recipe, objective, models).plain()}
    if objective.reads != "text":
        values["data.train"] = [each.plain() | {"chat": objective.reads} for each in recipe.data.train]
        kinds = [objective.reads if each.chat is None else each.chat for each in recipe.data.validation]
        values["data.validation"] = [each.plain() | {"chat": kind} for each, kind in zip(recipe.data.validation, kinds)]
    return recipe.with_values(values)


def _pinned_choice(recipe: Recipe, earlier: RunFolder | None, is_fork: bool) -> Any:
    """Return the choice with typed options, and with each frozen model's exact checkpoint or commit.

    A fork that goes on with its parent's objective goes on with the model that the parent started from.
    """
    choice: Any = recipe.train.objective
    objective, name, options = build_objective(recipe), name_of(choice), typed_options("objective", choice)
    before = earlier.recipe.train.objective if earlier else None
    goes_on = before is not None and name_of(before) == name
    kept = options_of(before) if before and goes_on else {}

    def exact(given: Any, old: Any) -> Any:
        if isinstance(given, list):
            return [exact(*pair) for pair in zip(given, old if old and len(old) == len(given) else [None] * len(given))]
        name = given.location
        return old if old and still_names(name, old) else open_model(pin(name, "model", old)).name

    for key, value in plugin_modules.options_of(objective).items():
        if value and all(isinstance(each, Frozen) for each in (value if isinstance(value, list) else [value])):
            options[key] = exact(value, kept.get(key))
    takes = inspect.signature(bound("objective", choice).func).parameters
    for key, frozen in frozen_in(objective):
        if earlier and goes_on and key in takes and not frozen.location and (is_fork or kept.get(key)):
            options[key] = kept.get(key) or str(earlier.checkpoints.at(earlier.timeline.origin.step).path.absolute())
    return {"name": name} | options if options else name


def _refuse_what_cannot_be(recipe: Recipe, objective: Objective) -> None:
    label = f"The objective {name_of(recipe.train.objective or '')}"
    undivided = {"text": [], "pairs": ["pipeline"], "prompts": ["pipeline", "expert"]}[objective.reads]
    if key := next((key for key in ("tensor", "context", *undivided) if getattr(recipe.parallel, key) > 1), None):
        raise InputError(f"{label} does not work with parallel.{key}. Use parallel.shard instead.")
    if recipe.runtime.arithmetic == "portable":
        raise InputError(f"{label} has no portable form. Set runtime.arithmetic=native.")
    if objective.reads != "text" and (recipe.data.pack == "stream" or recipe.data.mask_documents):
        raise InputError(f"{label} gives each record rows of its own. Leave data.pack and data.mask_documents out.")
    if objective.reads == "prompts":
        reward = objective.rollout.reward
        if isinstance(reward, dict) and "name" not in reward:
            raise InputError("train.objective.reward should have a `name` beside its options.")
        bound("reward", reward, "train.objective.reward")
        if uneven := [size for size in recipe.train.batch_sizes if size % objective.rollout.samples]:
            raise InputError(
                f"train.batch_size counts samples, and {uneven[0]} is no multiple of the {objective.rollout.samples} "
                "of one prompt. Change it, or train.objective.samples."
            )


def check_inputs(recipe: Recipe, corpus: Corpus) -> None:
    """Refuse frozen models with another vocabulary or too few positions, and records without the objective's fields."""
    objective = build_objective(recipe)
    for model in (open_model(each.location, checked=True) for _, each in frozen_in(objective) if each.location):
        if problem := _other_vocabulary(model, corpus.tokenizer, recipe.model.vocab_size):
            raise InputError(f"{model.name} has another vocabulary: {problem}. Train with its tokenizer.")
        if model.architecture.context < recipe.data.seq_len:
            raise InputError(f"{model.name} has a context of {model.architecture.context}. Lower data.seq_len to that.")
    if objective.fields or objective.reads == "prompts":
        RecordFields(corpus, objective.fields).check(corpus)
    stock = recipe.model.stock
    if stock and stock.findings and not stock.findings.chunked_loss:
        raise InputError(f"{stock.class_name} has no plain head, so it cannot take a train.objective.")


def _other_vocabulary(model: Model, ours: Tokenizer, rows: int) -> str | None:
    size, theirs = model.architecture.vocab_size, tokenizer_of(model)
    if size < ours.size or (theirs is None and size not in (rows, ours.size)):
        return f"it has {size:,} tokens, and this run {ours.size:,}"
    if theirs is None:
        return None
    added = theirs.backend.get_added_tokens_decoder()
    for index in (index for index in range(max(ours.size, theirs.size)) if index < ours.size or index not in added):
        if (token := theirs.backend.id_to_token(index)) != (own := ours.backend.id_to_token(index)):
            return f"its token {index} is {token!r}, and this run's is {own!r}"
    return None


class _CountingView(ModelView):
    """A model that computes nothing, and counts the rows of its blocks and the FLOPs of its head."""

    def __init__(self, config: Architecture, tally: dict[Any, int], key: object) -> None:
        super().__init__(config, self._fake_trunk, PLAIN, Head(torch.float32), LossSettings(1.0))
        self._tally, self._key = tally, key

    def _fake_trunk(self, batch: Batch, carry: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        config, shape = self.config, batch.inputs.shape
        self._tally[self._key] = self._tally.get(self._key, 0) + len(batch.inputs)
        carry |= {name: torch.randn(*shape, *size) for name, size in config.stream_at(config.layers).items() if name}
        hidden = torch.randn(*shape, config.width, requires_grad=torch.is_grad_enabled())
        return hidden, torch.ones(1, config.width).expand(config.vocab_size, -1)

    def logits(self, hidden: Tensor) -> Tensor:
        self._tally["heads"] += (6 if self._key == "own" else 2) * self.config.vocab_size * hidden.numel()
        return hidden.mean(-1, keepdim=True).expand(*hidden.shape[:-1], self.config.vocab_size)

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        self._another_head(hidden, targets)
        return -self.logits(hidden)[..., 0].square()

    def cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        return -(self.logprobs(hidden, targets) * (1 if weights is None else weights)).sum()

    def _next_token_losses(self) -> Tensor:
        return torch.zeros(())


def _measure(recipe: Recipe, objective: Objective, models: dict[str, Model]) -> Demands:
    config, length = recipe.model.architecture, recipe.data.seq_len
    make: Callable[[], Any] = plugin_modules.constructors_in(objective)[""]
    real: Any = construct_seeded(make, 0)
    frozen = [each for _, each in frozen_in(real)]
    configs = [models[each.location].architecture if each.location else config for each in frozen]
    short = length if length <= 2 * TRIED_LENGTH else TRIED_LENGTH
    tallies = [_dry_run(real, config, list(zip(frozen, configs)), each) for each in (short, min(length, 2 * short))]
    first, second = (each["heads"] for each in tallies)
    flops = first + (second - first) * (length - short) // short - cost.sequence_cost(config, length).flops
    for key, its in (("own", config), *enumerate(configs)):
        blocks = sum(cost.block_flops(its, layer, length) for layer in range(its.layers))
        flops += tallies[0].get(key, 0) * blocks // (1 if key == "own" else 3)
    if objective.reads == "prompts":
        flops += cost.sequence_cost(config, length).flops * min(length, objective.rollout.max_tokens) // (3 * length)
    return Demands(
        reads=objective.reads,
        samples=objective.rollout.samples if objective.reads == "prompts" else 1,
        rows=tallies[0]["own"],
        flops=flops,
        parameters=parameter_count(objective),
        frozen_parameters=sum(map(cost.parameters, configs)),
    )


def _dry_run(
    objective: Objective, config: Architecture, frozen: list[tuple[Frozen, Architecture]], length: int
) -> dict[Any, int]:
    """Run an objective on one record. Return the rows that each model has run on, and all other FLOPs as `heads`."""
    tally: dict[Any, int] = {"heads": 0}
    for key, (each, its) in enumerate(frozen):
        each.view = partial(_CountingView, its, tally, key)
    ids = torch.zeros(2 if objective.reads == "pairs" else 1, length, dtype=torch.long)
    set_current_step(1)
    with torch_defaults(), seeded(0):
        names = list(objective.fields)
        if objective.reads == "prompts":
            names += ["reward", "logprob", *objective.assess(torch.rand(objective.rollout.samples))]
        batch = Batch(ids, ids.clone(), None, {name: torch.ones(ids.shape) for name in names})
        with FlopCounterMode(display=False) as counter:
            _CountingView(config, tally, "own").run(objective, batch)
        objective.count(batch)
    return tally | {"heads": tally["heads"] + 3 * counter.get_total_flops()}
