"""The spec of Ostro's own transformer, which the other two specs extend. Imports torch only to build something."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ostro.config.architecture import EXPERT_SHAPES, ROUTING, Architecture, Counts, derive_sizes, override
from ostro.config.fields import Trait
from ostro.config.presets import PRESETS
from ostro.config.recipe import ParallelSection, Recipe, ResolvedRecipe
from ostro.config.schema import has_trait
from ostro.errors import InputError
from ostro.hf.families import Family

if TYPE_CHECKING:
    import torch

    from ostro.hf.tensors import FileTensors, FolderWeights
    from ostro.model.transformer import Transformer
    from ostro.model.weights import WeightSource

BALANCE_WEIGHT = 0.1  # of a new mixture. At 0.01 the busiest of a few experts has over twice the mean load.
MUP_GAIN = 0.64  # over the root of the base width is `init_std`: the usual 0.02 at 1024, which muP would else shrink
Wrap = Callable[[Any], Any]  # of a block's `forward`


class ModelSpec:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture

    # Before a launch

    @staticmethod
    def resolve(
        recipe: Recipe, start: Architecture | None, vocabulary: int | None, earlier: Recipe | None
    ) -> tuple[Architecture, int]:
        """Return the architecture and the sequence length. `start` is the model of `model.from`."""
        section, changes = recipe.model, recipe.model.changes()
        if start:
            values = _with_new_rows(start.plain() | changes, recipe, vocabulary)
            _require_usable_weights(start, derive_sizes(values | {"window_layers": "all"}), str(section.start_from))
        else:
            preset = PRESETS[section.preset] if section.preset else {}
            values = override(preset, changes)
            values["vocab_size"] = changes.get("vocab_size") or vocabulary or preset.get("vocab_size")
            values = _with_new_rows(values, recipe, vocabulary) if recipe.fork else values
        is_new_mixture = values.get("experts") and not (start.experts if start else "balance_weight" in preset)
        if is_new_mixture and values.get("balance", "loss") == "loss" and "balance_weight" not in changes:
            values["balance_weight"] = (
                earlier.model.balance_weight if earlier and earlier.model.experts else BALANCE_WEIGHT
            )
        if values.get("base_width") and not start and "init_std" not in changes:
            values["init_std"] = earlier.model.init_std if earlier else round(MUP_GAIN / values["base_width"] ** 0.5, 4)
        if vocabulary and values["vocab_size"] < vocabulary:
            raise InputError(
                f"The model has a vocabulary of {values['vocab_size']:,}, and the tokenizer has {vocabulary:,} "
                "tokens. Leave model.vocab_size out, or use the model's own tokenizer."
            )
        seq_len = recipe.data.seq_len or min(1024, values.get("context") or 1024)
        if not start and not changes.get("context"):
            values["context"] = max(values.get("context", 0), seq_len)
        if seq_len > values["context"]:
            values["context"] = _longer_context(recipe, values, seq_len, earlier)
        return derive_sizes(values | {"counts": None}), seq_len

    def counts(self, length: int) -> Counts | None:
        """Measure the parameters and FLOPs, unless `model.cost` has formulas for them."""
        return self.architecture.counts

    def check(self, recipe: ResolvedRecipe) -> Counts | None:
        """Refuse a model that would train wrongly with a recipe. Returns its counts, with what a dry run has found."""
        return self.architecture.counts

    def check_masks(self, recipe: ResolvedRecipe) -> None:
        """Refuse a model that would ignore document masks, for which the data has turned out to call."""

    def check_compiles(self, recipe: ResolvedRecipe, wrap: Wrap) -> None:
        """Raise unless the blocks run as whole graphs, when `wrap` traces them."""

    # Weights

    def skeleton(self, precision: "torch.dtype | None" = None) -> "Transformer":
        """Build the model on the meta device, where it takes no memory."""
        import torch

        from ostro.model.weights import skeleton

        return skeleton(self.architecture, precision or torch.float32)

    def for_inference(self, precision: "torch.dtype | None" = None) -> "Transformer":
        """Build the skeleton of a model that no recipe has checked."""
        return self.skeleton(precision)

    def build(self, weights: "WeightSource", device: "torch.device | str" = "cpu") -> "Transformer":
        """Build the whole model in fp32 in this process, in evaluation mode."""
        from ostro.model.weights import filled

        return filled(self.for_inference(), weights, device)

    def initial_weights(self, seed: int) -> "WeightSource":
        from ostro.model.weights import initial_weights

        return initial_weights(self.architecture, seed)

    def vocabulary_parameters(self) -> list[str]:
        """Name the parameters that have a row for each token, the embedding first."""
        return ["embedding.tokens", *([] if self.architecture.tie_embeddings else ["head"])]

    def stored_weights(self, folder: Path, family: Family) -> "FolderWeights":
        """Open the weights of a Hugging Face folder."""
        from ostro.hf.tensors import StoredWeights

        return StoredWeights(folder, family, self.architecture)

    def file_tensors(self, family: Family, weights: "WeightSource") -> "FileTensors":
        """Lay weights out as the tensors of a Hugging Face folder."""
        from ostro.hf.tensors import file_tensors

        return file_tensors(family, self.architecture, weights)


def check_context(model: Architecture, seq_len: int, settings: ParallelSection) -> None:
    """Refuse a `parallel.context` that does not divide a tensor rank's heads, the sequence or learned positions."""
    heads = "model.heads" if settings.tensor == 1 else "the heads of a tensor rank"
    sizes = {heads: model.heads // settings.tensor, "data.seq_len": seq_len}
    if model.positions == "learned":  # evaluation pads its sequences, and the padding needs positions too
        sizes["model.context"] = model.context
    if uneven := [f"{name} ({size})" for name, size in sizes.items() if size % settings.context]:
        common = math.gcd(*sizes.values())
        fitting = ", ".join(str(ways) for ways in range(1, common + 1) if common % ways == 0)
        raise InputError(
            f"parallel.context ({settings.context}) does not divide {' or '.join(uneven)}. It may be {fitting}."
        )


def parameter_count(module: "torch.nn.Module") -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def attention_flops(pairs: int, query: "torch.Tensor", value: "torch.Tensor") -> int:
    """Count attention's forward FLOPs over so many query-key pairs, for tensors [..., T, head]."""
    return 2 * pairs * math.prod(query.shape[:-2]) * (query.shape[-1] + value.shape[-1])


def _with_new_rows(values: dict[str, Any], recipe: Recipe, vocabulary: int | None) -> dict[str, Any]:
    """Grow existing weights' vocabulary to hold the tokens that the recipe adds, or that its own tokenizer has."""
    may_grow = recipe.tokenizer.add_tokens or (recipe.tokenizer.path and recipe.model.start_from)
    return values | {"vocab_size": max(values["vocab_size"], vocabulary)} if vocabulary and may_grow else values


def _longer_context(recipe: Recipe, values: dict[str, Any], seq_len: int, earlier: Recipe | None) -> int:
    """Extend an inherited RoPE context to `seq_len` in a fork or under YaRN. Otherwise refuse that length."""
    context = values["context"]
    rope = values.get("positions") == "rope"
    chosen = earlier is not None and context != earlier.model.context < seq_len
    scaling = recipe.model.rope_scaling
    has_yarn = scaling is not None and scaling.kind == "yarn"
    follows = not chosen if recipe.fork else has_yarn and not recipe.model.context
    if rope and follows:
        return seq_len
    if rope or not (recipe.fork or recipe.model.start_from):
        advice = f"Set model.context={seq_len}, or lower data.seq_len."
    else:
        advice = f"These weights have learned {context} positions, and no more can be added. Lower data.seq_len."
    raise InputError(f"data.seq_len ({seq_len}) exceeds model.context ({context}). {advice}")


def _require_usable_weights(old: Architecture, new: Architecture, origin: str) -> None:
    """Refuse weights of other shapes. Unlike a fork, `model.from` may upcycle to experts or add a balancing bias."""
    if new.experts and not old.experts:
        if old.mlp_bias:
            raise InputError(f"The MLPs of {origin} have biases, which experts have not, so it cannot be upcycled.")
        if new.expert_width != old.mlp_width:
            raise InputError(
                f"model.expert_width is {new.expert_width}, but upcycled experts are copies of the MLPs of {origin}, "
                f"which have {old.mlp_width} units. Leave the key out."
            )
        old = old.model_copy(update={key: getattr(new, key) for key in (*EXPERT_SHAPES, *ROUTING)})
    require_same_shapes(old.model_copy(update={"balance": "bias"}) if new.balance == "bias" else old, new, origin)


def require_same_shapes(old: Architecture, new: Architecture, origin: str) -> None:
    if not new.is_built_in:  # whose own tensors have been compared
        return
    if new.experts and not old.experts:
        raise InputError(f"{origin} is dense, and a fork keeps its parent's shapes. Upcycle it with model.from.")
    for key, value in old.plain().items():
        free = has_trait(f"model.{key}", Trait.NO_SHAPES)
        free &= key != "balance" or "bias" not in (old.balance, new.balance)
        free |= key == "vocab_size" and new.vocab_size > old.vocab_size
        free |= key == "dense_layers" and old.expert_layers == new.expert_layers
        free |= (key == "context" and old.positions == "rope") or (key == "activation" and old.gated == new.gated)
        if not free and value != getattr(new, key):
            raise InputError(
                f"model.{key} is {getattr(new, key)}, but the weights of {origin} have {value}. Leave the key out."
            )
