"""Training by transformers and torch alone, as the reference for `model.implementation: transformers`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from ostro.config.data import IGNORED
from ostro.hf.verification import quiet
from ostro.runs.folder import RunFolder


def load(folder: Path) -> Any:
    """With the plainest kernels that the class has."""
    with quiet(transformers):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
        )
    if any(report.values()):
        raise AssertionError(f"transformers does not load {folder} cleanly: {report}")
    with torch.device("meta"):  # loading thaws what the class has frozen, such as a table of sines
        constructed = type(model)(model.config)
    for name, parameter in constructed.named_parameters():
        model.get_parameter(name).requires_grad_(parameter.requires_grad)
    return model


def own_loss(model: Any, inputs: Tensor, targets: Tensor) -> Tensor:
    """What the class returns as its loss. A few can only shift the labels themselves, and so get one more token."""
    output = model(input_ids=inputs, labels=targets, shift_labels=targets, use_cache=False)
    takes_shifted = torch.isclose(output.loss, F.cross_entropy(output.logits.mT, targets), rtol=1e-6, atol=0)
    if takes_shifted or output.loss == model(input_ids=inputs, labels=inputs, shift_labels=targets).loss:
        return output.loss
    tokens, labels = (torch.cat([inputs[:, :1], each], 1) for each in (targets.clamp(min=0), targets))
    return model(input_ids=tokens, labels=labels, use_cache=False).loss


def _balance_by_layer(model: Any) -> None:
    """Put the mean of each layer's balancing loss in place of the loss over all layers."""
    balancing = sys.modules[type(model).__module__].load_balancing_loss_func

    def replaced(_: Any, __: Any, output: Any) -> None:
        losses = [balancing((each,), model.num_experts, model.num_experts_per_tok) for each in output.router_logits]
        output.loss = output.loss + model.router_aux_loss_coef * (sum(losses) / len(losses) - output.aux_loss)

    model.register_forward_hook(replaced)


def plain_steps(model: Any, run: RunFolder, weight_decay: float) -> Iterator[tuple[float, float]]:
    """The loss and the gradient norm of each step that a run has taken. The gradients are there until the next."""
    named = dict(model.train().named_parameters())
    batches, config = run.batches(), run.recipe.model.config
    if isinstance(config, dict) and config.get("output_router_logits"):
        model.config.output_router_logits = True
    if isinstance(config, dict) and config.get("router_aux_loss_by_layer"):
        _balance_by_layer(model)
    findings = run.recipe.model.stock and run.recipe.model.stock.findings
    gated = (name.rpartition(".gate.") for name, _ in model.named_buffers())
    biased = [model.get_submodule(path) for path, _, leaf in gated if leaf == "e_score_correction_bias"]
    chosen: dict[Any, list[Tensor]] = {each: [] for each in biased if findings and findings.moves_bias}
    for mixture, seen in chosen.items():
        mixture.experts.register_forward_pre_hook(lambda _, given, seen=seen: seen.append(given[1].flatten()))
    decaying = [name for name, each in named.items() if each.dim() > 1 and "bias" not in name.rpartition(".")[2]]
    groups = [
        {"params": [named[name] for name in decaying], "weight_decay": weight_decay},
        {"params": [each for name, each in named.items() if name not in decaying], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=run.recipe.optim.eps)
    size = run.recipe.train.micro_batch_size
    for line in run.metrics:
        batch = batches.read(batches.sequences(line["step"]))
        total = 0.0
        inputs, targets = torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets)
        for some, wanted in zip(inputs.split(size), targets.split(size)):
            loss = own_loss(model, some, wanted) * (wanted != IGNORED).sum() / (targets != IGNORED).sum()
            loss.backward()
            total += loss.item()
        yield total, float(torch.nn.utils.get_total_norm([p.grad for p in named.values() if p.grad is not None]))
        torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
        for mixture, seen in chosen.items():  # DeepSeek's rule; each micro-batch was run equally often
            bias = mixture.gate.e_score_correction_bias
            loads = torch.cat(seen).bincount(minlength=len(bias)).float()
            bias += run.recipe.model.balance_rate * (loads.mean() - loads).sign()
            seen.clear()
