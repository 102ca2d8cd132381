"""Tries a model on the host before it is used, for what would otherwise go wrong in silence."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from ostro.automodel.model import AutoModel
from ostro.automodel.stock import explaining, refusal
from ostro.automodel.thinning import fill, thin_out
from ostro.config.architecture import Architecture
from ostro.config.measured import Findings
from ostro.model.attention import KVCache
from ostro.model.plugin_modules import seeded
from ostro.model.weights import state_of
from ostro.progress import if_slow
from ostro.runtime.determinism import repeatable

MAX_LENGTH = 128
MIN_LENGTH = 8
TOLERANCE = 1e-4  # of the logits' spread; rounding alone gives about a hundredth of it
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


@contextmanager
def trying(config: Architecture, length: int) -> Iterator["ForwardTrial"]:
    """On one thread, since what is found here decides the bits."""
    model = AutoModel(config)
    with (
        if_slow(f"Trying {model.name} on the host."),
        repeatable(torch.device("cpu"), 1),
        explaining(f"A trial of {model.name} failed"),
    ):
        yield ForwardTrial(model, min(max(MIN_LENGTH, length), MAX_LENGTH, config.context))


class ForwardTrial:
    """One block of each kind, with fresh weights, on two rows of random tokens."""

    def __init__(self, model: AutoModel, length: int) -> None:
        self.model = model
        self.vocabulary = model.config.vocab_size
        fill(model, thin_out(model))
        model.requires_grad_()
        model.findings = Findings()
        generator = torch.Generator().manual_seed(0)
        self.ids, self.other = torch.randint(self.vocabulary, (2, 2, length), generator=generator)
        self.cut = length // 2 + 1 - length // 2 % 2  # odd, and so inside any chunk

    def note(self, **found: Any) -> None:
        self.model.findings = self.model.findings.model_copy(update=found)

    def logits(self, ids: Tensor, training: bool, seed: int = 0, starts: Tensor | None = None) -> Tensor:
        with seeded(seed):
            return self.model.train(training)(ids, starts)

    @torch.no_grad()
    def try_forward(self) -> None:
        self._check_state_stays()
        self._check_causal()
        self.note(masks_documents=self._masks_documents(), cache=self._cache_argument())

    def _check_state_stays(self) -> None:
        """What a pass left behind would depend on which micro-batches a rank had."""
        model = self.model
        name = self.model.name
        before = _checksums(model)
        first = self.logits(self.ids, training=False)
        if first.shape != (*self.ids.shape, self.vocabulary) or not first.isfinite().all():
            raise refusal(name, f"its logits are not {self.vocabulary} finite numbers for each token")
        self.logits(self.other, training=True)
        self.logits(self.other[:1, : self.cut], training=False)
        if changed := [key for key, value in _checksums(model).items() if value != before[key]]:
            raise refusal(name, f"a pass changes its {changed[0]}, so the run would depend on the number of ranks")
        if not torch.equal(first, self.logits(self.ids, training=False, seed=1)):
            raise refusal(name, "the same tokens do not give the same logits twice")

    def _check_causal(self) -> None:
        changed = torch.cat([self.ids[:, : self.cut], self.other[:, self.cut :]], 1)
        pairs = ([self.logits(ids, mode)[:, : self.cut] for ids in (self.ids, changed)] for mode in (False, True))
        if not all(_agree(*pair) for pair in pairs) or self._reach(slice(self.cut))[self.cut :].any():
            reason = "it is not causal, as a token's logits depend on later tokens"
            if getattr(self.model.stock.config, "is_decoder", None) is False:
                reason += ". To train it as a decoder, set model.config.is_decoder=true"
            raise refusal(self.model.name, reason)

    @torch.enable_grad()
    def _reach(self, places: slice, starts: Tensor | None = None) -> Tensor:
        """Which tokens the logits at some places have a gradient for. Fresh weights can make a leak far smaller than
        the rounding of the logits, but not zero."""
        offset = torch.zeros(self.ids.shape[1], 1, requires_grad=True)

        def shift(_: object, __: object, embedded: Tensor) -> Tensor:
            if embedded.shape[:2] != self.ids.shape:
                return embedded
            return embedded + offset * torch.linspace(-1, 1, embedded.shape[2])

        with self.model.embedding.register_forward_hook(shift):
            total = self.logits(self.ids, True, starts=starts)[:, places].square().sum()
        return torch.autograd.grad(total, offset, materialize_grads=True)[0][:, 0] != 0

    def _masks_documents(self) -> bool:
        """Whether a document that follows another gets the logits that it would alone."""
        self.note(masks_documents=True)
        starts = (torch.arange(self.ids.shape[1]) == self.cut).expand_as(self.ids)
        with suppress(Exception):  # it may take no positions
            packed, alone = self.logits(self.ids, False, starts=starts), self.logits(self.ids[:, self.cut :], False)
            leaks = self._reach(slice(self.cut, None), starts)[: self.cut].any()
            return _agree(packed[:, self.cut :], alone) and not leaks
        return False

    def _cache_argument(self) -> str | None:
        if "longrope" in str(self.model.values):  # whose frequencies change with the length, under the cached keys
            return None
        ids = self.ids[:1, : self.cut + 2]
        whole = self.logits(ids, training=False)
        for argument in CACHE_ARGUMENTS:
            self.note(cache=argument)
            with suppress(Exception):
                cache = [KVCache()]
                parts = [self.model(part, cache=cache) for part in ids.split([self.cut, 1, 1], 1)]
                if _agree(torch.cat(parts, 1), whole):
                    return argument
        return None


def _agree(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).abs().max() <= TOLERANCE * (other - other.mean((0, 1))).abs().max())


def _checksums(model: AutoModel) -> dict[str, int]:
    real = {name: each.detach() for name, each in state_of(model).items() if not each.is_meta}
    return {name: int(each.float().view(torch.int32).sum()) for name, each in real.items()}
