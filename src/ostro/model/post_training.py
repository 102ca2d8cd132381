"""Distillation, DPO and GRPO. They use only what `ostro.extend` has, so a copy of one is a plug-in."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from ostro.config.architecture import Architecture
from ostro.config.fields import Choice, Share
from ostro.errors import InputError
from ostro.model.auxiliary import log
from ostro.model.objective import Batch, Frozen, ModelView, Objective, Rollout
from ostro.plugins.registry import built_in


@built_in("objective", "distill")
class Distill(Objective):
    """(1 - weight) x cross-entropy + weight x temperature^2 x KL(teacher, student), after Hinton et al. 2015."""

    def __init__(
        self, config: Architecture, teacher: Frozen, weight: Share = 0.5, temperature: PositiveFloat = 1.0
    ) -> None:
        super().__init__()
        self.teacher, self.weight, self.temperature = teacher, weight, temperature

    def forward(self, model: ModelView, batch: Batch) -> Tensor:
        hidden, scored = model.hidden(batch), batch.scored
        kl = model.over_logits(self.divergence, hidden[scored], self.teacher.hidden(batch)[scored]).sum()
        log(kl=kl / scored.sum())
        return (1 - self.weight) * model.cross_entropy(hidden, batch.targets) + self.weight * self.temperature**2 * kl

    def divergence(self, logits: Tensor, teachers_hidden: Tensor) -> Tensor:
        theirs = self.teacher.logits(teachers_hidden)
        size = min(logits.shape[1], theirs.shape[1])  # either may have spare rows, which are no tokens
        ours, theirs = ((each[:, :size] / self.temperature).log_softmax(1) for each in (logits, theirs))
        return F.kl_div(ours, theirs, reduction="none", log_target=True).sum(1)


@built_in("objective", "dpo")
class DPO(Objective):
    """Direct preference optimisation (Rafailov et al. 2023), with the sigmoid loss."""

    reads = "pairs"

    def __init__(self, config: Architecture, beta: PositiveFloat = 0.1, reference: Frozen | None = None) -> None:
        super().__init__()
        self.beta, self.reference = beta, reference or Frozen()

    def forward(self, model: ModelView, batch: Batch) -> Tensor:
        theirs = self.reference.logprobs(batch)
        chosen, rejected = (model.logprobs(model.hidden(batch), batch.targets) - theirs).sum(1).chunk(2)
        margins = self.beta * (chosen - rejected)[self.counted(batch)]
        log(margin=margins.mean(), accuracy=(margins > 0).float().mean())
        return -F.logsigmoid(margins).sum()

    def count(self, batch: Batch) -> Tensor:
        return self.counted(batch).sum()

    def counted(self, batch: Batch) -> Tensor:
        """Tell which pairs count. One that is excluded has no targets."""
        return batch.scored.any(1).chunk(2)[0]


@built_in("objective", "grpo")
class GRPO(Objective):
    """Group relative policy optimisation (Shao et al. 2024), averaged over the step's tokens as in DAPO.

    Each sample is learned from once, by the weights that drew it, so the ratio is 1 and nothing is clipped.
    """

    reads = "prompts"

    def __init__(
        self,
        config: Architecture,
        reward: Choice,
        samples: PositiveInt = 8,
        max_tokens: PositiveInt = 64,
        temperature: PositiveFloat = 1.0,
        beta: NonNegativeFloat = 0.0,
        reference: Frozen | None = None,
    ) -> None:
        super().__init__()
        if samples < 2 or (reference and not beta):
            raise InputError("grpo needs at least 2 `samples` of a prompt, and takes a `reference` only with a `beta`.")
        self.rollout = Rollout(reward, samples, max_tokens, temperature)
        self.beta, self.reference = beta, (reference or Frozen()) if beta else None

    def assess(self, rewards: Tensor) -> dict[str, Tensor]:
        return {"advantage": (rewards - rewards.mean()) / (rewards.std() + 1e-4)}

    def forward(self, model: ModelView, batch: Batch) -> Tensor:
        temperature, scored = self.rollout.temperature, batch.scored
        logprobs = model.logprobs(model.hidden(batch), batch.targets, temperature)
        log(sampler_gap=(logprobs - batch.fields["logprob"])[scored].abs().mean())
        costs = -batch.fields["advantage"]
        if self.reference:
            gap = self.reference.logprobs(batch, temperature) - logprobs
            kl = gap.exp() - gap - 1
            log(kl=kl[scored].mean())
            costs = costs + self.beta * kl
        return (costs * torch.exp(logprobs - logprobs.detach()))[scored].sum()
