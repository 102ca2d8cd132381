"""Builds transformers' own class from the values of a config.json, on the meta device, and finds its parts."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ostro.errors import InputError, OstroError, is_out_of_memory, nearest
from ostro.hf.verification import quiet

Values = dict[str, Any]
Stock = Any  # a PreTrainedModel
CAUSAL_TYPES = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
FLOAT_TAG = "__float__"  # under which transformers writes what JSON lacks, such as Infinity
# What is known of single families, and no trial shows.
REFUSED = {
    "reformer": "its reversible layers run a backward pass of their own",
    "rwkv": "it rescales its weights in place for evaluation, and downloads a kernel on a GPU",
}


class Paths(NamedTuple):
    """The names of a model's parts in transformers."""

    embedding: str
    blocks: str
    head: str | None


def refusal(name: str, reason: str) -> InputError:
    return InputError(f"Ostro cannot use transformers' {name}: {reason}.")


@contextmanager
def explaining(what: str) -> Iterator[None]:
    """transformers tells of a config that does not fit its class with errors of every kind."""
    try:
        with quiet(transformers):
            yield
    except Exception as error:
        if isinstance(error, OstroError) or is_out_of_memory(error):
            raise
        said = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(f"{what} ({type(error).__name__}: {said}). Check model.config.") from error


def config_class(values: Values) -> Any:
    """Only the installed classes are looked at, so no code from a model's folder is ever run."""
    kind = values.get("model_type")
    if not isinstance(kind, str):
        raise InputError("model.config has no model_type. Give a config.json, or add one such as `model_type: phi3`.")
    if kind not in CAUSAL_TYPES:
        raise InputError(
            f"transformers {transformers.__version__} has no causal language model of the model_type {kind[:80]!r} "
            f"(the nearest is {nearest(kind, CAUSAL_TYPES)}), and Ostro never runs code from a model's folder. A later "
            "transformers may have it."
        )
    return transformers.CONFIG_MAPPING[kind]


def stock_config(values: Values) -> Any:
    own = {key: value for key, value in values.items() if key != "quantization_config"}
    with explaining(f"transformers does not accept this {values.get('model_type')} config"):
        return config_class(values).from_dict(_with_floats(copy.deepcopy(own)))


def _with_floats(value: Any) -> Any:
    if isinstance(value, dict):
        is_float = list(value) == [FLOAT_TAG]
        return float(value[FLOAT_TAG]) if is_float else {key: _with_floats(each) for key, each in value.items()}
    return list(map(_with_floats, value)) if isinstance(value, list) else value


def build_stock(values: Values, device: str = "meta") -> Stock:
    config = stock_config(values)
    with explaining(f"transformers cannot build this {config.model_type}"), torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)


def paths_in(stock: Stock) -> Paths:
    """The blocks are the list of modules with the most parameters."""
    names = {module: name for name, module in stock.named_modules()}
    lists = [module for module in names if isinstance(module, nn.ModuleList) and len(module)]
    with explaining(f"{type(stock).__name__} does not name its embedding and its head"):
        embedding = stock.get_input_embeddings()
        head = stock.get_output_embeddings()
    if not lists or embedding not in names or not isinstance(getattr(embedding, "weight", None), nn.Parameter):
        raise refusal(type(stock).__name__, "it is not one token embedding and a list of layers")
    blocks = max(lists, key=lambda each: sum(parameter.numel() for parameter in each.parameters()))
    return Paths(names[embedding], names[blocks], names.get(head))
