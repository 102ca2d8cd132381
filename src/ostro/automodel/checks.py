"""Refuses what a model cannot do, and records in its architecture how the rest is done."""

import logging
from collections.abc import Callable
from typing import Any

from ostro.automodel.files import refuse_quantised
from ostro.automodel.forward_trial import trying
from ostro.automodel.loss_trial import LossTrial
from ostro.automodel.model import AutoModel
from ostro.automodel.stock import explaining, refusal
from ostro.config.architecture import Architecture
from ostro.config.measured import Findings
from ostro.config.recipe import Recipe
from ostro.errors import InputError
from ostro.model.implementations import check_document_masks
from ostro.ops.kernels import compute_dtype, foreign_projections

log = logging.getLogger("ostro")
INFERENCE_LENGTH = 16


def for_inference(config: Architecture) -> Architecture:
    """A run's model has been examined already."""
    if config.stock and config.stock.findings:
        return config
    with trying(config, INFERENCE_LENGTH) as trial:
        trial.try_forward()
        LossTrial(trial).choose_loss()
    return _with_findings(config, trial.model.findings)


def for_training(recipe: Recipe) -> Architecture:
    config = recipe.model.architecture
    _check_on_paper(AutoModel(config), recipe)
    with trying(config, recipe.data.seq_len) as trial:
        model = trial.model
        losses = LossTrial(trial)
        trial.try_forward()
        check_document_masks(_with_findings(config, model.findings), recipe.data)
        losses.choose_loss()
        trial.note(unused=losses.unused())
        if recipe.runtime.compile is True:
            _check_compiles(model)
        if recipe.runtime.device == "cpu":
            model.precision = compute_dtype(recipe.train.precision)
        with explaining(f"A trial of {model.name} failed with train.precision={recipe.train.precision}"):
            losses.try_backward()
    _tell(model)
    return _with_findings(config, model.findings)


def run_compiled(recipe: Recipe, wrap: Callable[[Any], Any]) -> None:
    """Run each kind of layer forward and backward, with its `forward` wrapped. The recipe has the model's findings."""
    config = recipe.model.architecture
    _check_compiles(AutoModel(config))
    with trying(config, recipe.data.seq_len) as trial:
        for block in trial.model.layers:
            block.forward = wrap(block.forward)
        LossTrial(trial).try_backward()


def _with_findings(config: Architecture, findings: Findings) -> Architecture:
    assert config.counts and config.stock
    counts = config.counts.model_copy(update={"stock": config.stock.model_copy(update={"findings": findings})})
    return config.model_copy(update={"counts": counts})


def _check_on_paper(model: AutoModel, recipe: Recipe) -> None:
    refuse_quantised(model.values, recipe.model.start_from)
    if recipe.runtime.arithmetic == "portable":
        raise InputError("runtime.arithmetic=portable does not cover model.implementation=transformers. Leave it out.")
    if recipe.train.precision == "fp8" and not foreign_projections(model):
        raise InputError(f"The layers of {model.name} have no nn.Linear to run in FP8. Set train.precision=bf16.")
    for key in ("layerdrop", "decoder_layerdrop"):
        if getattr(model.stock.config, key, 0):
            raise refusal(model.name, f"ranks would skip different layers. Set model.config.{key}=0")


def _check_compiles(model: AutoModel) -> None:
    if not model.stock._can_compile_fullgraph or model.findings.auxiliary_loss or model.findings.unused:
        raise InputError(
            f"The layers of this {model.name} cannot be compiled as whole graphs, which the same bits need. "
            "Set runtime.compile=false."
        )


def _tell(model: AutoModel) -> None:
    findings = model.findings
    config = model.stock.config
    loss = "Ostro's chunked loss" if findings.chunked_loss else "the loss on its own logits"
    log.info("transformers' %s, with %s%s.", model.name, loss, " and its aux_loss" if findings.auxiliary_loss else "")
    if getattr(config, "router_aux_loss_coef", 0) and not findings.auxiliary_loss:
        log.warning(
            "As this config stands, transformers leaves the router's balancing loss out. To count it, set "
            "model.config.output_router_logits=true, and check model.config.router_aux_loss_coef."
        )
    if findings.unused:
        log.warning("The loss does not depend on %s, which will stay as they are.", ", ".join(findings.unused))
