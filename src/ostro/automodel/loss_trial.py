"""Finds the cheapest way to the loss that a model itself gives, and tries its backward pass."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ostro.automodel.forward_trial import ForwardTrial
from ostro.automodel.losses import unused_by
from ostro.automodel.model import in_general
from ostro.automodel.stock import refusal
from ostro.config.data import IGNORED
from ostro.model.auxiliary import merge_rows
from ostro.model.loss import Objective
from ostro.model.plugin_modules import seeded

TOLERANCE = 1e-5  # relative; rounding alone gives about a hundredth of it
ON_LOGITS: dict[str, Any] = {"chunked_loss": False, "logit_scale": 1.0, "logit_cap": None}


class LossTrial:
    def __init__(self, trial: ForwardTrial) -> None:
        self.trial = trial
        self.model = trial.model
        self.ids = trial.ids
        self.targets = torch.cat([self.ids[:, 1:], torch.full((len(self.ids), 1), IGNORED)], 1)

    @torch.no_grad()
    def choose_loss(self) -> None:
        own = self._own_losses()
        adds_terms = bool(self._other_terms())  # however small they are
        for way in filter(None, [self._after_the_head(adds_terms), ON_LOGITS]):
            self.trial.note(**way, auxiliary_loss=adds_terms)
            with suppress(Exception):
                ours = self._our_loss()
                if any(abs(ours - each) <= TOLERANCE * abs(each) for each in own):
                    return
        raise refusal(self.model.name, "its loss is not the next token's cross-entropy, with or without terms added")

    def unused(self) -> list[str]:
        """But for experts that are modules of their own, to which the trial may have sent no token."""
        total, parameters = self._total()
        unused = set(unused_by(total, parameters))
        names: dict[Tensor, str] = {each: name for name, each in self.model.named_parameters()}
        used = {in_general(names[each]) for each in parameters if each not in unused}
        found = {in_general(names[each]) for each in unused} - used
        return sorted(name for name in found if ".experts." not in name)

    def try_backward(self) -> None:
        torch.autograd.grad(self._total()[0], self.model.get_parameter("embedding.weight"))

    def _own_losses(self) -> list[float]:
        """Most classes shift the labels, and some take them shifted."""
        stock = self.model.stock
        stand_in = self.model.stock.loss_function
        losses = []
        stock.loss_function = self.model.own_loss_function
        for labels in (self.ids, self.targets):
            with seeded(0):
                losses.append(float(self.model.train().run(self.ids, labels=labels.clone()).output.loss))
        stock.loss_function = stand_in
        return losses

    def _other_terms(self, head: Callable[[Tensor], Tensor] | None = None) -> Tensor | None:
        """The model's loss without its cross-entropy, or None if that cannot be taken out."""
        model = self.model.train()
        losses = []
        for labels in (self.ids, self.trial.other):
            with seeded(0), model.head_as(head) if head else nullcontext():
                losses.append(model.run(self.ids, labels=labels).output.loss)
        return losses[0] if torch.equal(*losses) else None

    def _our_loss(self) -> float:
        model = self.model.train()
        count = int((self.targets != IGNORED).sum())
        model.auxiliary.clear()
        model.auxiliary.begin_pass(1 / count, count)
        with seeded(0), torch.enable_grad():
            total = model.loss(self.ids, self.targets, None, Objective(1 / count))[0].detach()
        return float(total) + merge_rows(model.auxiliary.take_rows(total.device), count).get("aux_loss", 0.0)

    def _after_the_head(self, adds_terms: bool) -> dict[str, Any] | None:
        """If the logits are cap x tanh(scale x a plain head's output / cap), those numbers.

        The head is made to put out values of every size, since fresh logits are too small to show a cap.
        """
        head = getattr(self.model, "head", None)
        if type(head) is not nn.Linear or head.bias is not None:
            return None
        raw = torch.linspace(-300, 300, self.ids.numel() * len(head.weight)).view(*self.ids.shape, -1)
        raw[0, 0, :2] = torch.tensor([2.0**-20, 2.0**40])
        with suppress(Exception):
            with self.model.head_as(lambda _: raw.clone()):
                logits = self.trial.logits(self.ids, training=True)
                as_in_evaluation = torch.equal(logits, self.trial.logits(self.ids, training=False))
            scale = float(f"{float(logits[0, 0, 0]) * 2**20:.7g}")
            top = float(logits[0, 0, 1])
            cap = float(f"{top:.7g}") if top < 2**20 else None
            expected = raw * scale if cap is None else cap * torch.tanh(raw * scale / cap)
            needs_logits = adds_terms and self._other_terms(lambda _: raw) != self._other_terms(lambda _: raw / 2)
            if as_in_evaluation and scale > 0 and not needs_logits and torch.allclose(logits, expected, 1e-5, 1e-6):
                return {"chunked_loss": True, "logit_scale": scale, "logit_cap": cap}
        return None

    def _total(self) -> tuple[Tensor, list[Tensor]]:
        self.model.auxiliary.begin_pass(1.0, 1)
        with seeded(0):
            total, _, parameters = self.model.train().loss_and_parameters(self.ids, self.targets, None, Objective(1.0))
        return total, [each for each in parameters if not each.is_meta]
