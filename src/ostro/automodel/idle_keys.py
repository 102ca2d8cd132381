"""transformers takes any key of a config in silence. This finds those that have no effect."""

import inspect
import re
import sys
from functools import cache
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, modeling_rope_utils

from ostro.automodel.configs import KERNELS
from ostro.automodel.stock import Values, config_class, stock_config
from ostro.config.differences import flatten
from ostro.errors import nearest

ROPE_SECTIONS = ("rope_parameters", "rope_scaling")


def keys_of(values: Values) -> list[str]:
    """With those inside RoPE's sections, which no class of their own checks."""
    return [*values, *flatten({key: values[key] for key in ROPE_SECTIONS if isinstance(values.get(key), dict)})]


def idle_keys(values: Values) -> dict[str, str]:
    """Each with the reason, and what to do."""
    config, words = stock_config(values), _words_of(config_class(values))
    settled, idle = flatten(config.to_dict()), {}
    own = settled.keys() | config.attribute_map.keys()
    nested = {leaf: name for name in settled if (leaf := name.rpartition(".")[2]) not in own}
    for key in keys_of(values):
        if key.rpartition(".")[2] not in words and key not in KERNELS:
            guess = nearest(key, settled.keys() - {key})
            idle[key] = f"is no key of {type(config).__name__}, and would have no effect. Did you mean {guess}?"
        elif key in nested and settled[nested[key]] != values[key]:
            idle[key] = f"is overruled by the config's own {nested[key]}. Set model.config.{nested[key]}."
    return idle


@cache
def _words_of(kind: Any) -> set[str]:
    """The attributes, fields and strings in the source of a config's class and of its model."""
    classes = [*kind.__mro__[:-1], MODEL_FOR_CAUSAL_LM_MAPPING[kind]]
    modules = {sys.modules[each.__module__] for each in classes} | {modeling_rope_utils}
    source = "".join(inspect.getsource(module) for module in modules if module.__name__.startswith("transformers"))
    return set(re.findall(r"""(?<=[."'])\w+|(?<= )\w+(?=: )""", source))
