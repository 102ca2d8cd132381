"""Where a model comes from if it is not Ostro's own. Each is loaded by name, when a recipe first asks for it."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from ostro.config.architecture import Architecture
from ostro.config.data import DataSection
from ostro.config.recipe import Recipe
from ostro.errors import InputError, install_command, require

if TYPE_CHECKING:
    import torch

    from ostro.model.transformer import Transformer
    from ostro.model.weights import WeightSource

MIN_TRANSFORMERS = 5  # from which a class can initialise any one of its modules


class FileTensors(NamedTuple):
    """A model as its Hugging Face files hold it."""

    shapes: dict[str, tuple[int, ...]]
    read: "Callable[[str], torch.Tensor]"


class FolderWeights(Protocol):
    """A `WeightSource` on a Hugging Face folder."""

    dtype: "torch.dtype"

    def __call__(self, name: str, rows: range) -> "torch.Tensor": ...


class Implementation(Protocol):
    def read_config(self, values: dict[str, Any], origin: str) -> Architecture:
        """From a config.json."""

    def resolve(
        self, recipe: Recipe, start: Architecture | None, vocabulary: int | None, earlier: Recipe | None
    ) -> tuple[Architecture, int]:
        """The model and the sequence length. `start` is the model of `model.from`."""

    def for_training(self, recipe: Recipe) -> Architecture:
        """Refuse what cannot be trained, and record how the rest is."""

    def run_compiled(self, recipe: Recipe, wrap: Callable[[Any], Any]) -> None:
        """Run a pass on the host with each layer's `forward` wrapped, and raise if the layers cannot be compiled."""

    def for_inference(self, config: Architecture) -> Architecture:
        """Likewise, for scoring and generation."""

    def skeleton(self, config: Architecture, precision: "torch.dtype") -> "Transformer": ...

    def initial_weights(self, config: Architecture, seed: int) -> "WeightSource": ...

    def stored_weights(self, folder: Path, config: Architecture) -> FolderWeights: ...

    def file_tensors(self, config: Architecture, weights: "WeightSource") -> FileTensors: ...


def transformers_implementation() -> Implementation:
    version = require("transformers", "verify", "model.implementation=transformers").__version__
    if int(version.partition(".")[0]) < MIN_TRANSFORMERS:
        raise InputError(
            f"model.implementation=transformers needs transformers {MIN_TRANSFORMERS} or later, and this is {version}. "
            f"To upgrade it: {install_command('verify')} --upgrade"
        )
    return cast(Implementation, importlib.import_module("ostro.automodel.implementation"))


def implementation_of(config: Architecture) -> Implementation | None:
    """None for Ostro's own."""
    return None if config.is_built_in else transformers_implementation()


def check_document_masks(config: Architecture, data: DataSection) -> None:
    """Once the model has been tried, and again when it is known which sources hold conversations."""
    stock = config.stock
    if not (stock and stock.findings) or stock.findings.masks_documents:
        return
    if data.mask_documents:
        what, fix = "data.mask_documents", "data.mask_documents=false"
    elif any(data.packs(source.chat) for source in (*data.train, *data.validation)):
        what, fix = "the masks between packed documents", "data.pack=stream"
    else:
        return
    raise InputError(
        f"{stock.class_name} would ignore {what}: a document's tokens still depend on those before it, as they do "
        f"through a recurrent or convolutional layer. Set {fix}."
    )
