"""How two resolved recipes differ, and whether that changes the bits."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from ostro.config.data import Source
from ostro.config.fields import Trait
from ostro.config.recipe import Recipe
from ostro.config.schema import has_trait

_EXCLUDE = "data.exclude"  # may list thousands of documents, so it is compared whole and shown in part


@dataclass(frozen=True)
class Difference:
    key: str
    old: Any
    new: Any

    @property
    def changes_bits(self) -> bool:
        return not has_trait(self.key, Trait.NO_BITS)

    @property
    def is_a_sources_default(self) -> bool:
        """True for a default of a source that only one side has, whose other keys say more."""
        field = Source.model_fields.get(self.key.rpartition(".")[2]) if self.key.startswith("data.train.") else None
        return field is not None and (self.old, self.new) in ((None, field.default), (field.default, None))

    def __str__(self) -> str:
        if fnmatchcase(self.key, "plugins.*.sha256"):
            old, new = (str(each)[:12] for each in (self.old, self.new))
            return f"{self.key.removesuffix('.sha256')}: its code, with the sha256 {old} -> {new}"
        return f"{self.key}: {shown(self.key, self.old)} -> {shown(self.key, self.new)}"


def shown(key: str, value: Any) -> str:
    return _some_documents(value) if key == _EXCLUDE else str(value)


def _some_documents(listed: list[dict[str, Any]]) -> str:
    named = [
        f"{PurePosixPath(each['file']).name} {record}"
        for each in listed
        for record in (each["record"] if isinstance(each["record"], list) else [each["record"]])
    ]
    return (", ".join(named[:3]) or "none") + (f" and {len(named) - 3:,} more" if named[3:] else "")


def differences(old: Recipe, new: Recipe) -> list[Difference]:
    before, after = flatten(old.plain()), flatten(new.plain())
    derived = ("model.counts", "train.demands", "pins.")  # which follow from the rest
    keys = [key for key in before | after if not key.startswith(derived)]
    if old.parallel.reduce == new.parallel.reduce == "exact":
        keys.remove("parallel.replicas")  # like the number of ranks, it is then only a launch's affair
    return [Difference(k, before.get(k), after.get(k)) for k in keys if before.get(k) != after.get(k)]


def flatten(value: Any, key: str = "") -> dict[str, Any]:
    """Flatten nested sections into dotted keys. Lists of plain values stay lists."""
    if isinstance(value, list) and value and key != _EXCLUDE and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {key: value}
    return {k: v for name, item in value.items() for k, v in flatten(item, f"{key}.{name}".lstrip(".")).items()}
