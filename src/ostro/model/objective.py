"""Objectives, which decide what is learned, and the views of models that they compute with."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic_core import core_schema
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ostro.config.architecture import Architecture
from ostro.config.data import IGNORED
from ostro.config.fields import Choice
from ostro.errors import InputError
from ostro.model.attention import Context, contexts, positions_of
from ostro.model.auxiliary import collecting
from ostro.model.loss import LossSettings, head_loss
from ostro.ops.cross_entropy import CrossEntropy, Head, head_logits, token_chunks
from ostro.ops.kernels import Kernels
from ostro.ops.plan import CHUNK_LOGITS


class Batch(NamedTuple):
    """One micro-batch. Each tensor is [B, T]. Of preference pairs, the first half of the rows are the chosen."""

    inputs: Tensor
    targets: Tensor  # the next tokens, and `IGNORED` where there is nothing to predict
    starts: Tensor | None = None  # each document's first token, if documents are masked
    fields: dict[str, Tensor] = {}  # numbers of the record, or of the sample, that each target is from

    @property
    def scored(self) -> Tensor:
        """Whether each place has a target."""
        return self.targets != IGNORED


@dataclass(frozen=True)
class Rollout:
    """How an objective that reads prompts has its samples drawn and rewarded."""

    reward: Choice
    samples: int
    max_tokens: int
    temperature: float = 1.0


class Objective(nn.Module):
    """Turns a micro-batch into the sum that is minimised. This one predicts the next token.

    A subclass is made from `(config, **options)`. Its own parameters are trained and saved with the model's.
    """

    reads: Literal["text", "pairs", "prompts"] = "text"
    fields: tuple[str, ...] = ()  # numbers to read from each record of the data
    rollout: Rollout  # if it reads prompts

    def forward(self, model: "ModelView", batch: Batch) -> Tensor:
        return model.cross_entropy(model.hidden(batch), batch.targets)

    def count(self, batch: Batch) -> float | Tensor:
        """Return what a micro-batch adds to the number that the step's sum is divided by."""
        return batch.scored.sum()

    def assess(self, rewards: Tensor) -> dict[str, Tensor]:
        """Turn the rewards [samples] of one prompt's samples into more of the batch's fields, each [samples]."""
        return {}


NEXT_TOKEN = Objective()
# From a batch, and a carry to fill, to the last hidden states [B, T, D] and the head's weight [V, D].
Trunk = Callable[[Batch, dict[str, Tensor]], tuple[Tensor, Tensor]]


class _Pass(NamedTuple):
    batch: Batch
    hidden: Tensor
    weight: Tensor


class ModelView:
    """The model during one pass. Its head works on chunks of tokens, and may be used many times."""

    def __init__(
        self, config: Architecture, trunk: Trunk, kernels: Kernels, head: Head, settings: LossSettings
    ) -> None:
        self.config = config
        self.carry: dict[str, Tensor] = {}  # as the last layer has left it
        self._trunk, self._kernels, self._head, self._settings = trunk, kernels, head, settings
        self._done: _Pass | None = None
        self._losses: Tensor | None = None  # each next token's cross-entropy, once a use of the head has given it
        self._targets: Tensor | None = None  # of the batch that is being trained on
        self._uses = 0

    def hidden(self, batch: Batch) -> Tensor:
        """Run the model up to its head, and return the hidden states [B, T, width] after the last norm."""
        if self._done is None:
            with torch.autocast(batch.inputs.device.type, enabled=False):
                self._done = _Pass(batch, *self._trunk(batch, self.carry))
        elif batch.inputs is not self._done.batch.inputs:
            raise InputError("model.hidden runs once in a pass. Join your batches' rows into one, with torch.cat.")
        return self._done.hidden

    def cross_entropy(self, hidden: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """Sum the cross-entropy over the targets, each times its weight."""
        if (weights is not None and weights.requires_grad) or not torch.is_grad_enabled():
            return -(self.logprobs(hidden, targets) * (1 if weights is None else weights)).sum()
        head = self._another_head(hidden, targets)
        factors = None if weights is None else weights.expand_as(targets).reshape(-1, 1).float()
        settings = replace(self._settings, workspace=head.workspace)
        with torch.autocast(hidden.device.type, enabled=False):
            head = replace(head, weights=factors)
            total, each = head_loss(
                self._kernels.cross_entropy, hidden.float(), self._pass.weight, targets, head, settings
            )
        self._note(hidden, targets, each)
        return total / torch.full((), settings.scale, device=total.device)  # which `run` undoes exactly

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """Return each target's log-probability, and 0 where there is none. Its backward pass recomputes the logits."""
        head, kernel = self._another_head(hidden, targets), self._kernels.any_shape.cross_entropy
        if temperature != 1:
            hidden, head = hidden / temperature, replace(head, cap=head.cap and head.cap / temperature)
        scored = targets != IGNORED
        with torch.autocast(hidden.device.type, enabled=False):
            found = _LogProbabilities.apply(hidden[scored].float(), self._pass.weight, targets[scored], head, kernel)
        found = found.new_zeros(targets.shape).masked_scatter(scored, found)
        self._note(hidden, targets, -found.detach())
        return found

    def logits(self, hidden: Tensor) -> Tensor:
        """Return all the logits [..., V] in fp32. `over_logits` needs far less memory."""
        return head_logits(hidden, self._pass.weight, self._head.precision, self._head.cap)

    def over_logits(self, function: Callable[..., Tensor], hidden: Tensor, *others: Tensor) -> Tensor:
        """Apply `function(logits [N, V], *others [N, ...]) -> [N]` to every token, a chunk at a time."""
        rows = [each.flatten(0, hidden.dim() - 2) for each in (hidden, *others)]

        def of_chunk(x: Tensor, *rest: Tensor) -> Tensor:
            return function(self.logits(x), *rest)

        size = CHUNK_LOGITS[hidden.device.type] // self.config.vocab_size
        chunks = token_chunks(max(1, len(rows[0])), size)
        found = [checkpoint(of_chunk, *(each[some] for each in rows), use_reentrant=False) for some in chunks]
        return torch.cat(found).view(hidden.shape[:-1])

    def token_vectors(self, ids: Tensor) -> Tensor:
        """Return the head's rows [..., width] for some tokens: their embeddings, if the two are tied."""
        return F.embedding(ids.clamp(min=0), self._pass.weight)

    def context(self, batch: Batch) -> Context:
        """Return the last layer's context, for a block of the objective's own."""
        positions = positions_of(batch.inputs, batch.starts, None)
        context = contexts(self.config, positions, batch.starts, None, self._kernels, batch.inputs)[-1]
        return context._replace(carry=dict(self.carry))

    def run(self, objective: Objective | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the scalar to differentiate, and each next token's cross-entropy [B, T]."""
        settings, precision = self._settings, self._head.precision
        self._targets = batch.targets
        if objective is None:
            return NEXT_TOKEN(self, batch) * settings.scale, self._next_token_losses()
        with torch.autocast(batch.inputs.device.type, precision, precision != torch.float32, cache_enabled=False):
            total, emitted = collecting(objective, self, batch)
        is_number = isinstance(total, Tensor) and total.numel() == 1
        if not (is_number and self._done and total.requires_grad == torch.is_grad_enabled()):
            raise InputError("An objective should return one number, a sum that depends on `model.hidden(batch)`.")
        total, auxiliary = total.float().reshape(()), settings.auxiliary
        means = {"objective": total / (settings.count or 1)}
        for name, value in [*means.items(), *(each[:2] for each in emitted if not each.is_loss)]:
            auxiliary.keep(name, value, summed=False, weight=settings.count * settings.is_real)
        losses = [each for each in emitted if each.is_loss]
        # Whatever the objective has left unused still gets a gradient, of zero.
        unused = [self._done.hidden, *([] if self._uses else [self._done.weight])]
        total = auxiliary.attach(total * (settings.scale * settings.is_real), losses, objective, others=unused)
        return total, self._next_token_losses()

    @property
    def _pass(self) -> _Pass:
        if self._done is None:
            raise InputError("An objective should call model.hidden(batch) before it uses the head.")
        return self._done

    def _another_head(self, hidden: Tensor, targets: Tensor) -> Head:
        """Return settings for one more use of the head, with buffers that leave earlier uses' gradients alone."""
        if hidden.shape != (*targets.shape, self._pass.weight.shape[1]):
            raise InputError(
                f"The head takes hidden states [..., {self._pass.weight.shape[1]}] and targets [...], and was given "
                f"{list(hidden.shape)} and {list(targets.shape)}."
            )
        self._uses += 1
        return replace(self._head, workspace=self._settings.workspace.part(self._uses - 1))

    def _note(self, hidden: Tensor, targets: Tensor, losses: Tensor) -> None:
        if hidden is self._pass.hidden and targets is self._targets:
            self._losses = losses

    @torch.no_grad()
    def _next_token_losses(self) -> Tensor:
        if self._losses is not None:
            return self._losses
        (_, hidden, weight), targets = self._pass, self._targets
        assert targets is not None
        if hidden.shape[1] != targets.shape[1] or len(hidden) < len(targets):
            raise InputError("model.hidden takes the batch's own rows first, with their length, for `loss` to log.")
        return self._kernels.any_shape.cross_entropy.score(hidden[: len(targets)], weight, targets, self._head)[0]


class _LogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, head: Head, kernel: CrossEntropy) -> Tensor:
        ctx.save_for_backward(x, weight, targets)
        ctx.head, ctx.kernel = head, kernel
        return -kernel.score(x, weight.detach(), targets, head)[0]

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, targets = ctx.saved_tensors
        head = replace(ctx.head, weights=-outer[0][:, None])
        found = ctx.kernel.gradients(x, weight.detach(), targets[:, None], head)
        return found.d_x, found.d_weight, None, None, None


class Frozen:
    """Another model, such as a teacher, which is pinned by the hash of its weights. As an option's type, its name.

    With no name, it is the model that the run starts from. An objective keeps it in an attribute.
    """

    def __init__(self, location: str | None = None) -> None:
        self.location = location
        self.view: Callable[[], ModelView] | None = None  # of one pass; given once the model has been loaded

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.str_schema())

    @torch.no_grad()
    def hidden(self, batch: Batch) -> Tensor:
        """Return its hidden states [B, T, its width] after the last norm."""
        if self.view is None:
            raise InputError("An objective should keep each `Frozen` in an attribute, or in a list that is one.")
        self._last = self.view()
        return self._last.hidden(batch)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits [..., V] of some of its hidden states."""
        return self._last.logits(hidden)

    @torch.no_grad()
    def logprobs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Return each target's log-probability [B, T], and 0 where there is none."""
        hidden = self.hidden(batch)
        return self._last.logprobs(hidden, batch.targets, temperature)
