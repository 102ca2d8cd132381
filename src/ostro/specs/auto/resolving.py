"""From the `model` section as written to an architecture, whose sizes only describe transformers' config."""

from collections.abc import Collection
from typing import Any

from torch import nn

from ostro.config.architecture import Architecture, derive_sizes
from ostro.config.recipe import Recipe
from ostro.errors import InputError
from ostro.model.weights import state_of
from ostro.specs.auto.checks import with_findings
from ostro.specs.auto.classes import Values, build_hf_model, hf_config, paths_in
from ostro.specs.auto.configs import changed_keys, idle_keys, overruled_keys, read_values, text_model, with_changes
from ostro.specs.auto.counting import measure
from ostro.specs.auto.model import BY_LAYER, AutoModel
from ostro.specs.built_in import BALANCE_WEIGHT

USUAL_LENGTH = 1024
SHORT_LENGTH = 16  # for a model that is only opened, of which only the parameters matter
UNLIMITED_CONTEXT = 2048  # for a model whose config states none
_FREE = ("implementation", "config", "counts", "vocab_size")
_DESCRIBED = (
    "context",
    "layers",
    "width",
    "heads",
    "kv_heads",
    "head_size",
    "mlp_width",
    "positions",
    "tie_embeddings",
)


def architecture_of(values: Values, origin: str) -> Architecture:
    try:
        model = _described(text_model(values), 0)
        return model.model_copy(update={"counts": measure(model, min(SHORT_LENGTH, model.context))})
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def resolve(
    recipe: Recipe, start: Architecture | None, vocabulary: int | None, earlier: Recipe | None
) -> tuple[Architecture, int]:
    section = recipe.model
    if section.preset:
        raise InputError("model.preset names one of Ostro's own models. With transformers' class, give model.config.")
    values = _values(recipe, start, earlier)
    values = _with_vocabulary(values, _vocabulary(recipe, values, vocabulary))
    model = _described(values, recipe.data.seq_len)
    _refuse_ostros_keys(recipe, model, earlier)
    if old := earlier.model if earlier and recipe.fork else start:
        _require_same_shapes(old, model)
    if vocabulary and model.vocab_size < vocabulary:
        raise InputError(
            f"The model has a vocabulary of {model.vocab_size:,}, and the tokenizer has {vocabulary:,} tokens. "
            f"Use the model's own tokenizer{'' if start else f', or set model.vocab_size={vocabulary}'}."
        )
    length = recipe.data.seq_len or min(USUAL_LENGTH, model.context)
    if length > model.context:
        raise InputError(
            f"data.seq_len ({length}) exceeds the model's context ({model.context}). Lower it, or raise "
            "model.config.max_position_embeddings."
        )
    model = model.model_copy(update={"counts": measure(model, length)})
    if earlier and earlier.model.stock and earlier.model.config == values:
        return with_findings(model, earlier.model.stock.findings), length  # which decide the bits
    return model, length


def _values(recipe: Recipe, start: Architecture | None, earlier: Recipe | None) -> Values:
    given = recipe.model.config
    changes = {"path": given} if isinstance(given, str) else dict(given or {})
    path = changes.pop("path", None)
    if start and path:
        raise InputError("model.from brings its own config. Leave out that, or the file in model.config.")
    if not (start or given):
        raise InputError("model.implementation=transformers needs model.from, or model.config for fresh weights.")
    base = start.config if start and isinstance(start.config, dict) else read_values(str(path)) if path else {}
    values = with_changes(base, changes)
    if not start:
        values.pop("quantization_config", None)  # of weights that go unused
    before = earlier.model.config if earlier else None
    if not recipe.model.stock:
        _refuse_unused_changes(base, values)
        chosen = changes.keys() if start or path else changes.keys() - {"pad_token_id"}
        return _with_defaults(values, chosen, start is None, before)
    if isinstance(before, dict):  # a resolved recipe spells out its whole config
        _refuse_unused_changes(before, values)
    else:
        _refuse_unused_changes(base, values, from_file=recipe.model.stock.idle_keys)
    return values


def _with_defaults(values: Values, chosen: Collection[str], is_fresh: bool, earlier: Any) -> Values:
    """Turn a mixture's balancing loss on. Fresh weights get a weight for it that works, and lose the padding id.

    That id is of another tokenizer, and would freeze a real token's embedding. A run keeps what it began with.
    """
    config, defaults = hf_config(values), dict[str, Any]()
    if hasattr(config, "router_aux_loss_coef") and hasattr(config, "output_router_logits"):
        defaults["output_router_logits"] = True
        if "output_router_logits" not in chosen and not config.output_router_logits:
            defaults[BY_LAYER] = True
        if is_fresh:
            defaults["router_aux_loss_coef"] = BALANCE_WEIGHT
    if is_fresh and getattr(config, "pad_token_id", None) is not None:
        defaults["pad_token_id"] = None
    if isinstance(earlier, dict):
        defaults = {key: earlier[key] for key in defaults if key in earlier}
    changed = values | {key: value for key, value in defaults.items() if key not in chosen}
    if "pad_token_id" in defaults:
        try:
            architecture_of(changed, "model.config")
        except InputError:  # a class that cannot run without a padding id
            changed["pad_token_id"] = config.pad_token_id
    return changed


def _refuse_unused_changes(base: Values, values: Values, from_file: Collection[str] = ()) -> None:
    if not (changed := changed_keys(base, values).difference(from_file)):
        return
    overruled = overruled_keys(values) if base else {}  # a whole config may state what its class derives
    for key, reason in (overruled | idle_keys(values)).items():
        if key in changed:
            raise InputError(f"model.config.{key} {reason}")


def _vocabulary(recipe: Recipe, values: Values, tokens: int | None) -> int | None:
    """Choose the vocabulary size: the config's or else the tokenizer's, grown to hold the tokens that a recipe adds."""
    section = recipe.model
    tokens = tokens if tokens != 1 else None  # 1 stands for a tokenizer not yet read
    stated = section.vocab_size or values.get("vocab_size")
    if section.stock:  # a resolved recipe has it twice, and either may have been raised
        stated = max(section.vocab_size, values.get("vocab_size") or 0)
    if not (section.start_from or recipe.fork):
        return stated or tokens
    may_grow = recipe.tokenizer.add_tokens or (recipe.tokenizer.path and section.start_from)
    return tokens if may_grow and tokens and tokens > (stated or hf_config(values).vocab_size) else stated


def _with_vocabulary(values: Values, size: int | None) -> Values:
    """Set a config's vocabulary size, and drop the special ids beyond it."""
    if size is None or size == values.get("vocab_size"):
        return values
    config = hf_config(values)
    ids = {key: getattr(config, key, None) for key in ("pad_token_id", "bos_token_id", "eos_token_id")}
    beyond = [key for key, each in ids.items() if each and max(each if isinstance(each, list) else [each]) >= size]
    return values | dict.fromkeys(_vocabulary_keys(values), size) | dict.fromkeys(beyond)


def _vocabulary_keys(values: Values) -> list[str]:
    """List the keys of a config that give the rows of a table of tokens."""
    config = hf_config(values).to_dict()
    return ["vocab_size", *(key for key in config if "vocab_size" in key and config[key] == config.get("vocab_size"))]


def _described(values: Values, length: int) -> Architecture:
    """Describe a config as an `Architecture`, for reports and estimates. The model is built from `config` alone."""
    hf_model = build_hf_model(values)
    config = hf_model.config
    paths = paths_in(hf_model)
    table = hf_model.get_input_embeddings().weight

    plain = config.to_dict()  # an attribute that differs among the layers would raise

    def size(default: int, *keys: str) -> int:
        found = (plain.get(config.attribute_map.get(key, key)) for key in keys)
        return next((each for each in found if type(each) is int and each > 0), default)

    width, heads = size(table.shape[1], "hidden_size"), size(1, "num_attention_heads")
    kv_heads = size(heads, "num_key_value_heads")
    head_size = size(max(1, width // heads), "head_dim")
    rope = str(plain.get("rope_parameters") or "")
    return derive_sizes(
        {
            "implementation": "transformers",
            "config": values,
            "vocab_size": size(len(table), "unpadded_vocab_size", "vocab_size"),
            "context": size(max(length, UNLIMITED_CONTEXT), "max_position_embeddings", "max_seq_len"),
            "layers": len(hf_model.get_submodule(paths.blocks)),
            "width": width,
            "heads": heads,
            "kv_heads": heads if heads % kv_heads else kv_heads,
            "head_size": head_size,
            "mlp_width": size(4 * width, "intermediate_size", "ffn_dim", "n_inner"),
            "positions": "rope" if rope and "dynamic" not in rope and head_size % 2 == 0 else "learned",
            "tie_embeddings": getattr(hf_model.get_output_embeddings(), "weight", None) is table,
            "dropout": _highest_dropout(hf_model),
        }
    )


def _highest_dropout(hf_model: nn.Module) -> float:
    """Return the modules' highest dropout rate. A config also has rates for heads that a language model lacks."""
    rates = [0.0]
    for module in hf_model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or (name == "p" and isinstance(module, nn.Dropout))):
                rates.append(value)
    return max(rate for rate in rates if rate < 1)


def vocabulary_parameters(model: Architecture) -> list[str]:
    """Name the parameters that grow with the vocabulary, the embedding first."""
    assert isinstance(model.config, dict)
    more = dict.fromkeys(_vocabulary_keys(model.config), model.vocab_size + 1)
    larger = state_of(
        AutoModel(model.model_copy(update={"vocab_size": model.vocab_size + 1, "config": model.config | more}))
    )
    grown = [name for name, each in AutoModel(model).named_parameters() if each.shape != larger[name].shape]
    return sorted(grown, key=lambda name: not name.startswith("embedding."))


def _require_same_shapes(old: Architecture, new: Architecture) -> None:
    if old.is_built_in:
        raise InputError("A fork keeps its parent's model.implementation. Use model.from with an export of the parent.")
    if old.config == new.config:
        return
    theirs, ours = ({name: tuple(t.shape) for name, t in state_of(AutoModel(each)).items()} for each in (old, new))
    if new.vocab_size > old.vocab_size:
        for table in vocabulary_parameters(old):
            theirs[table] = (new.vocab_size, *theirs[table][1:])
    if name := next((name for name in ours | theirs if ours.get(name) != theirs.get(name)), None):
        raise InputError(
            f"model.config gives {name} the shape {ours.get(name)}, and in the weights to start from it has "
            f"{theirs.get(name)}. Leave that change out."
        )


def _refuse_ostros_keys(recipe: Recipe, model: Architecture, earlier: Recipe | None) -> None:
    """Refuse Ostro's own model keys that are not true of the model. A resolved recipe has all, most at defaults."""
    described = [model.plain(), earlier.model.plain()] if earlier else [model.plain()]
    for key, value in recipe.model.changes().items():
        may_stand = recipe.model.stock or key in _DESCRIBED or ("dropout" in key and not model.dropout)
        if key not in _FREE and not (may_stand and any(value == each[key] for each in described)):
            raise InputError(
                f"model.{key} has no effect with model.implementation=transformers. Leave it out, and change "
                "transformers' own keys, as in model.config.num_hidden_layers=4."
            )
