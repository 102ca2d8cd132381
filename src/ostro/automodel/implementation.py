"""The functions of `ostro.model.implementations.Implementation`."""

from pathlib import Path

import torch

from ostro.automodel.checks import for_inference as for_inference
from ostro.automodel.checks import for_training as for_training
from ostro.automodel.checks import run_compiled as run_compiled
from ostro.automodel.model import AutoModel
from ostro.automodel.resolving import read_config as read_config
from ostro.automodel.resolving import resolve as resolve
from ostro.automodel.weights import FolderWeights, as_in_files, fresh_weights
from ostro.config.architecture import Architecture
from ostro.model.implementations import FileTensors
from ostro.model.weights import WeightSource


def skeleton(config: Architecture, precision: torch.dtype) -> AutoModel:
    return AutoModel(config, precision)


def initial_weights(config: Architecture, seed: int) -> WeightSource:
    return fresh_weights(AutoModel(config), seed)


def stored_weights(folder: Path, config: Architecture) -> FolderWeights:
    return FolderWeights(folder, AutoModel(config))


def file_tensors(config: Architecture, weights: WeightSource) -> FileTensors:
    return as_in_files(AutoModel(config), weights)
