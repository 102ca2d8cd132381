"""The spec of `model.implementation: transformers`, which trains that library's own classes."""

from pathlib import Path

import torch

from ostro.config.architecture import Counts
from ostro.config.recipe import ResolvedRecipe
from ostro.hf.families import Family
from ostro.hf.tensors import FileTensors
from ostro.model.weights import WeightSource
from ostro.specs.auto import checks, resolving
from ostro.specs.auto.model import AutoModel
from ostro.specs.auto.weights import AutoWeights, as_in_files, fresh_weights
from ostro.specs.built_in import ModelSpec, Wrap


class TransformersSpec(ModelSpec):
    resolve = staticmethod(resolving.resolve)

    def check(self, recipe: ResolvedRecipe) -> Counts | None:
        return checks.for_training(recipe).counts

    def check_masks(self, recipe: ResolvedRecipe) -> None:
        checks.check_document_masks(self.architecture, recipe.data)

    def check_compiles(self, recipe: ResolvedRecipe, wrap: Wrap) -> None:
        checks.run_compiled(recipe, wrap)

    def skeleton(self, precision: torch.dtype | None = None) -> AutoModel:
        return AutoModel(self.architecture, precision or torch.float32)

    def for_inference(self, precision: torch.dtype | None = None) -> AutoModel:
        return AutoModel(checks.for_inference(self.architecture), precision or torch.float32)

    def initial_weights(self, seed: int) -> WeightSource:
        return fresh_weights(self.skeleton(), seed)

    def vocabulary_parameters(self) -> list[str]:
        return resolving.vocabulary_parameters(self.architecture)

    def stored_weights(self, folder: Path, family: Family) -> AutoWeights:
        return AutoWeights(folder, self.skeleton())

    def file_tensors(self, family: Family, weights: WeightSource) -> FileTensors:
        return as_in_files(self.skeleton(), weights)
