"""Builds transformers' own class from the values of a config.json, and initialises it."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ostro.errors import InputError, OstroError, is_out_of_memory, nearest
from ostro.hf.verification import quiet
from ostro.model.plugin_modules import seeded
from ostro.seeds import derive_seed

Values = dict[str, Any]
HFModel = Any  # a PreTrainedModel
CAUSAL_TYPES = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
FLOAT_TAG = "__float__"  # under which transformers writes what JSON lacks, such as Infinity
# What is known of single families, and no dry run shows.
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
    """Turn errors into an `InputError`: transformers raises every kind for a config that does not fit its class."""
    try:
        with quiet(transformers):
            yield
    except Exception as error:
        if isinstance(error, OstroError) or is_out_of_memory(error):
            raise
        said = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(f"{what} ({type(error).__name__}: {said}). Check model.config.") from error


def config_class(values: Values) -> Any:
    """Return a `model_type`'s config class, from the installed ones only: no code in a model's folder is ever run."""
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


def hf_config(values: Values) -> Any:
    own = {key: value for key, value in values.items() if key != "quantization_config"}
    with explaining(f"transformers does not accept this {values.get('model_type')} config"):
        return config_class(values).from_dict(_with_floats(copy.deepcopy(own)))


def _with_floats(value: Any) -> Any:
    if isinstance(value, dict):
        is_float = list(value) == [FLOAT_TAG]
        return float(value[FLOAT_TAG]) if is_float else {key: _with_floats(each) for key, each in value.items()}
    return list(map(_with_floats, value)) if isinstance(value, list) else value


def build_hf_model(values: Values, device: str = "meta") -> HFModel:
    config = hf_config(values)
    with explaining(f"transformers cannot build this {config.model_type}"), torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)


def paths_in(hf_model: HFModel) -> Paths:
    """Find a model's embedding, blocks and head. The blocks are the list of modules with the most parameters."""
    names = {module: name for name, module in hf_model.named_modules()}
    lists = [module for module in names if isinstance(module, nn.ModuleList) and len(module)]
    with explaining(f"{type(hf_model).__name__} does not name its embedding and its head"):
        embedding = hf_model.get_input_embeddings()
        head = hf_model.get_output_embeddings()
    if not lists or embedding not in names or not isinstance(getattr(embedding, "weight", None), nn.Parameter):
        raise refusal(type(hf_model).__name__, "it is not one token embedding and a list of layers")
    blocks = max(lists, key=lambda each: sum(parameter.numel() for parameter in each.parameters()))
    return Paths(names[embedding], names[blocks], names.get(head))


def draw(hf_model: HFModel, values: Values, names: Collection[str], seed: int) -> dict[str, Tensor]:
    """Initialise some tensors by the class's own scheme, as a function of the seed and the modules' names.

    The model is on the meta device, and stays there.
    As in transformers, the scheme visits their modules and then those that hold them, which may draw again.
    """
    places = {name: (hf_model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in names}
    held = {name: getattr(*place) for name, place in places.items()}
    try:
        for name, place in places.items():
            setattr(*place, _blank(held[name]))
        with explaining(f"{type(hf_model).__name__} cannot initialise its modules one by one"), torch.no_grad():
            for path, module, scheme in _visits(hf_model, "", hf_model, list(names)):
                first = next(name for name in names if name.startswith(path))  # so that no two blocks get one draw
                with seeded(derive_seed(seed, "module", path, first)):
                    scheme(module)
        drawn = {name: getattr(*place).detach() for name, place in places.items()}
    finally:
        for name, place in places.items():
            setattr(*place, held[name])
    if unset := [name for name, tensor in drawn.items() if tensor.is_meta or tensor.isnan().any()]:
        drawn |= _as_constructed(values, unset, derive_seed(seed, "constructor", unset[0]))
    return drawn


def _as_constructed(values: Values, names: list[str], seed: int) -> dict[str, Tensor]:
    """Return the tensors that only the constructors initialise. They run on the host; other parameters go to meta.

    A parameter has no name yet when it is made, so it is known by its turn.
    """
    made: list[tuple[nn.Module, str]] = []
    with register_module_parameter_registration_hook(lambda module, leaf, _: made.append((module, leaf))):
        paths = {module: path for path, module in build_hf_model(values).named_modules()}
    turns = iter([f"{paths.get(module)}.{leaf}" in names for module, leaf in made])

    def keep_if_wanted(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        if next(turns, False) or parameter.is_meta:
            return parameter
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(keep_if_wanted), seeded(seed):
        hf_model = build_hf_model(values, "cpu")
    state = {name: attrgetter(name)(hf_model) for name in names}
    if unset := [name for name in names if state[name].is_meta or not state[name].isfinite().all()]:
        raise refusal(type(hf_model).__name__, f"it does not initialise {unset[0]}")
    return {name: state[name].detach() for name in names}


def _blank(like: Tensor) -> Tensor:
    blank = torch.full(like.shape, torch.nan if like.is_floating_point() else 0, dtype=like.dtype, device="cpu")
    return nn.Parameter(blank, like.requires_grad) if isinstance(like, nn.Parameter) else blank


def _visits(
    module: nn.Module, path: str, model: HFModel, names: list[str]
) -> Iterator[tuple[str, nn.Module, Callable[[nn.Module], None]]]:
    """Yield the modules that hold `names`, children first, each with the nearest model's initialisation scheme."""
    model = module if isinstance(module, PreTrainedModel) else model
    for name, child in module.named_children():
        if within := [each for each in names if each.startswith(f"{path}{name}.")]:
            yield from _visits(child, f"{path}{name}.", model, within)
    yield path, module, model._init_weights  # which every class of transformers defines
