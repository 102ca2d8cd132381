"""transformers takes any key of a config in silence. This finds those that have no effect."""

import inspect
import re
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, modeling_rope_utils

from ostro.automodel.configs import KERNELS
from ostro.automodel.stock import Values, config_class, stock_config
from ostro.config.differences import flatten
from ostro.errors import nearest

ROPE_SECTIONS = ("rope_parameters", "rope_scaling")


def changed_keys(old: Values, new: Values) -> set[str]:
    before = _with_rope_keys(old)
    return {key for key, value in _with_rope_keys(new).items() if key not in before or before[key] != value}


def idle_keys(values: Values) -> dict[str, str]:
    """Each with the reason, and what to do."""
    config = stock_config(values)
    known = _keys_read_by(config_class(values)) | config.attribute_map.keys()
    settled = flatten(config.to_dict())
    own = settled.keys() | config.attribute_map.keys()
    nested = {leaf: name for name in settled if (leaf := name.rpartition(".")[2]) not in own}
    idle = {}
    for key in _with_rope_keys(values):
        if key.rpartition(".")[2] not in known and key not in KERNELS:
            guess = nearest(key, settled.keys() - {key})
            idle[key] = f"is no key of {type(config).__name__}, and would have no effect. Did you mean {guess}?"
        elif key in nested and settled[nested[key]] != values[key]:
            idle[key] = f"is overruled by the config's own {nested[key]}. Set model.config.{nested[key]}."
    newer = flatten(values.get("rope_parameters") or {}, "rope_parameters")
    if values.get("rope_scaling") and any(settled.get(key) != value for key, value in newer.items()):
        idle["rope_parameters"] = "is overruled by the config's own rope_scaling. Make the change there."
        idle["rope_scaling"] = "would replace the config's own rope_parameters. Make the change there."
    return idle


def overruled_keys(values: Values) -> dict[str, str]:
    """Those for which the class takes another value, because it derives one or has the key under two names."""
    config = stock_config(values)
    settled = config.to_dict()
    overruled = {}
    for key, value in values.items():
        name = config.attribute_map.get(key, key)
        taken = settled.get(name, value)
        if isinstance(value, int | float | str) and taken != value:
            overruled[key] = f"would have no effect: by its other keys, {type(config).__name__} takes {name}={taken}."
    return overruled


def _with_rope_keys(values: Values) -> Values:
    """Also those inside RoPE's sections, which no class of their own checks."""
    return values | flatten({key: values[key] for key in ROPE_SECTIONS if isinstance(values.get(key), dict)})


@cache
def _keys_read_by(kind: Any) -> set[str]:
    """From the source: the fields and attributes of a config's class, what its model reads of it, and quoted words.

    A dictionary's keys do not count: in a config's class they name modules, for parallelism. Nor does the source of the
    bases that all configs share, which mentions keys that only some models have.
    """
    of_config = _source_of(kind.__mro__)
    of_model = _source_of([MODEL_FOR_CAUSAL_LM_MAPPING[kind]]) + inspect.getsource(modeling_rope_utils)
    fields = re.findall(r"(?<=self\.)\w+|(?<=^    )\w+(?=: )", of_config, re.MULTILINE)
    read = re.findall(r"""(?<=config\.)\w+|(?<=["'])\w+(?=["'](?!:))""", of_config + of_model)
    return {*fields, *read, *dir(PreTrainedConfig())}


def _source_of(classes: Iterable[type]) -> str:
    modules = {each.__module__ for each in classes if each.__module__.startswith("transformers.models.")}
    return "".join(inspect.getsource(sys.modules[name]) for name in modules)
