"""A `ModelSpec` is all that the rest of Ostro asks of a kind of model. This chooses among the three."""

from typing import Any

from ostro.config.architecture import Architecture
from ostro.errors import InputError, install_command, require
from ostro.hf.families import FAMILIES, OWN_CODE, Family, family_of, read_config
from ostro.specs.built_in import ModelSpec

MIN_TRANSFORMERS = 5  # from which a class can initialise any one of its modules


def spec_of(architecture: Architecture) -> ModelSpec:
    """Return an architecture's spec. Only the built-in one imports no torch, which a launcher avoids if it can."""
    if not architecture.is_built_in:
        _require_transformers()
        from ostro.specs.auto import TransformersSpec

        return TransformersSpec(architecture)
    if architecture.plugin_parts:
        from ostro.specs.plugin import PluginSpec

        return PluginSpec(architecture)
    return ModelSpec(architecture)


def open_config(values: dict[str, Any], origin: str, implementation: str | None = None) -> tuple[Family, Architecture]:
    """Read a config.json: by default as Ostro's own model if it has the family, and otherwise as transformers'."""
    if values.get("model_type") == OWN_CODE.model_type:
        raise InputError(f"{origin} is of an export with its own code, which Ostro does not run. Give its run instead.")
    is_foreign = isinstance(kind := values.get("model_type"), str) and kind not in FAMILIES
    if implementation == "ostro" or (implementation is None and not is_foreign):
        try:
            return read_config(values, origin)
        except InputError as error:
            offer = " To train transformers' own class instead, set model.implementation=transformers."
            raise InputError(f"{error}{offer if implementation else ''}") from None
    _require_transformers()
    from ostro.specs.auto.resolving import architecture_of

    model = architecture_of(values, origin)
    return family_of(model), model


def _require_transformers() -> None:
    version = require("transformers", "verify", "model.implementation=transformers").__version__
    if int(version.partition(".")[0]) < MIN_TRANSFORMERS:
        raise InputError(
            f"model.implementation=transformers needs transformers {MIN_TRANSFORMERS} or later, and this is {version}. "
            f"To upgrade it: {install_command('verify')} --upgrade"
        )
