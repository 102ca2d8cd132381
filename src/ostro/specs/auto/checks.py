"""Dry-runs a transformers model before launch, refuses what it cannot do, and records how the rest is done."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ostro.config.architecture import Architecture, Findings
from ostro.config.data import IGNORED, DataSection
from ostro.config.recipe import Recipe
from ostro.errors import InputError
from ostro.model.attention import KVCache
from ostro.model.auxiliary import merge_rows
from ostro.model.loss import LossSettings
from ostro.model.plugin_modules import seeded
from ostro.model.weights import state_of
from ostro.ops.kernels import compute_dtype, torch_projections
from ostro.progress import if_slow
from ostro.runtime.determinism import repeatable
from ostro.specs.auto.classes import explaining, refusal
from ostro.specs.auto.counting import fill, thin_out
from ostro.specs.auto.model import AutoModel, in_general, unused_by
from ostro.specs.auto.weights import refuse_quantised

MAX_LENGTH = 128
MIN_LENGTH = 8
TOLERANCE = 1e-4  # of the logits' spread; rounding alone gives about a hundredth of it
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
_LENGTHS = re.compile("scale|position|window|chunk|context|length|seq|topk$")  # keys that may count tokens
LOSS_TOLERANCE = 1e-5  # relative; rounding alone gives about a hundredth of it
ON_LOGITS: dict[str, Any] = {"chunked_loss": False, "logit_scale": 1.0, "logit_cap": None}
INFERENCE_LENGTH = 16
log = logging.getLogger("ostro")


def for_training(recipe: Recipe) -> Architecture:
    config = recipe.model.architecture
    _check_config(AutoModel(config), recipe)
    with trying(config, recipe.data.seq_len) as dry_run:
        model = dry_run.model
        dry_run.try_forward()
        dry_run.note(moves_bias=not recipe.model.start_from)
        if model.findings.masks_documents and not _masks_beyond_the_trial(config, recipe.data.seq_len):
            dry_run.note(masks_documents=False)
        check_document_masks(with_findings(config, model.findings), recipe.data)
        dry_run.choose_loss()
        dry_run.note(unused=dry_run.unused())
        if recipe.runtime.compile is True:
            _check_compiles(model)
        if recipe.runtime.device == "cpu":
            model.precision = compute_dtype(recipe.train.precision)
        with explaining(f"A trial of {model.name} failed with train.precision={recipe.train.precision}"):
            dry_run.try_backward()
    findings = model.findings
    loss = "Ostro's chunked loss" if findings.chunked_loss else "the loss on its own logits"
    log.info("transformers' %s, with %s%s.", model.name, loss, " and its aux_loss" if findings.auxiliary_loss else "")
    if findings.unused:
        log.warning("The loss does not depend on %s, which will stay as they are.", ", ".join(findings.unused))
    return with_findings(config, findings)


def _masks_beyond_the_trial(config: Architecture, length: int) -> bool:
    """Try the masks again, with each length in the config that the run's sequences pass scaled down to the trial's."""

    def scaled(values: Any, key: str = "") -> Any:
        if isinstance(values, dict):
            return {name: scaled(value, name) for name, value in values.items()}
        is_passed = type(values) is int and MAX_LENGTH // 4 < values < length and _LENGTHS.search(key)
        return MAX_LENGTH // 4 if is_passed else values

    if (values := scaled(config.config)) == config.config:
        return True
    with trying(config.model_copy(update={"config": values}), length) as dry_run, torch.no_grad():
        return dry_run.masks_documents()


def for_inference(config: Architecture) -> Architecture:
    """Return the architecture with a dry run's findings. A run's model has them already."""
    if config.stock and config.stock.findings:
        return config
    with trying(config, INFERENCE_LENGTH) as dry_run:
        dry_run.try_forward()
        dry_run.choose_loss()
    return with_findings(config, dry_run.model.findings)


def run_compiled(recipe: Recipe, wrap: Callable[[Any], Any]) -> None:
    """Run each kind of layer forward and backward, with its `forward` wrapped. The recipe has the model's findings."""
    config = recipe.model.architecture
    _check_compiles(AutoModel(config))
    with trying(config, recipe.data.seq_len) as dry_run:
        for block in dry_run.model.layers:
            block.forward = wrap(block.forward)
        dry_run.try_backward()


def check_document_masks(config: Architecture, data: DataSection) -> None:
    """Refuse document masks for a model whose dry run has shown that it ignores them."""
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
        f"{stock.class_name} would ignore {what}: a document's tokens still depend on those before it, or on its "
        f"place in the row, as through a recurrent layer. Set {fix}."
    )


@contextmanager
def trying(config: Architecture, length: int) -> Iterator["DryRun"]:
    """Set up a dry run of a model, on one thread, since what it finds decides the bits."""
    model = AutoModel(config)
    with (
        if_slow(f"Trying {model.name} on the host."),
        repeatable(torch.device("cpu"), 1),
        explaining(f"A trial of {model.name} failed"),
    ):
        yield DryRun(model, min(max(MIN_LENGTH, length), MAX_LENGTH, config.context))


class DryRun:
    """One block of each kind, with fresh weights, on two rows of random tokens."""

    def __init__(self, model: AutoModel, length: int) -> None:
        self.model = model
        self.vocabulary = model.config.vocab_size
        fill(model, thin_out(model))
        model.requires_grad_()
        model.findings = Findings()
        generator = torch.Generator().manual_seed(0)
        self.ids, self.other = torch.randint(self.vocabulary, (2, 2, length), generator=generator)
        self.targets = torch.cat([self.ids[:, 1:], torch.full((len(self.ids), 1), IGNORED)], 1)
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
        self.note(masks_documents=self.masks_documents(), cache=self._cache_argument())

    def _check_state_stays(self) -> None:
        """Refuse a model whose passes change its state, which would depend on the micro-batches that a rank had."""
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
        """Return, for each token, whether the logits at some places have a gradient for it.

        Fresh weights can make a leak far smaller than the rounding of the logits, but not zero.
        """
        offset = torch.zeros(self.ids.shape[1], 1, requires_grad=True)

        def shift(_: object, __: object, embedded: Tensor) -> Tensor:
            if embedded.shape[:2] != self.ids.shape:
                return embedded
            return embedded + offset * torch.linspace(-1, 1, embedded.shape[2])

        with self.model.embedding.register_forward_hook(shift):
            total = self.logits(self.ids, True, starts=starts)[:, places].square().sum()
        return torch.autograd.grad(total, offset, materialize_grads=True)[0][:, 0] != 0

    def masks_documents(self) -> bool:
        """Tell whether a document that follows another gets the logits that it would alone."""
        self.note(masks_documents=True)
        starts = (torch.arange(self.ids.shape[1]) == self.cut).expand_as(self.ids)
        with suppress(Exception):  # it may take no positions
            packed, alone = self.logits(self.ids, False, starts=starts), self.logits(self.ids[:, self.cut :], False)
            leaks = self._reach(slice(self.cut, None), starts)[: self.cut].any()
            last = len(starts[0]) * 7 // 8  # a short one, whose frequencies a long one beside it must not change
            short = self.logits(self.ids, False, starts=(torch.arange(len(starts[0])) == last).expand_as(self.ids))
            is_alone = _agree(short[:, last:], self.logits(self.ids[:, last:], False))
            return _agree(packed[:, self.cut :], alone) and is_alone and not leaks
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

    @torch.no_grad()
    def choose_loss(self) -> None:
        """Find the cheapest way to the model's own loss."""
        own = self._own_losses()
        adds_terms = bool(self._other_terms())  # however small they are
        for way in filter(None, [self._after_the_head(adds_terms), ON_LOGITS]):
            self.note(**way, auxiliary_loss=adds_terms)
            with suppress(Exception):
                ours = self._our_loss()
                if any(abs(ours - each) <= LOSS_TOLERANCE * abs(each) for each in own):
                    return
        raise refusal(self.model.name, "its loss is not the next token's cross-entropy, with or without terms added")

    def unused(self) -> list[str]:
        """Name the parameters that get no gradient, but for expert modules, which may just have had no token."""
        total, parameters = self._total()
        unused = set(unused_by(total, parameters))
        names: dict[Tensor, str] = {each: name for name, each in self.model.named_parameters()}
        used = {in_general(names[each]) for each in parameters if each not in unused}
        found = {in_general(names[each]) for each in unused} - used
        return sorted(name for name in found if ".experts." not in name)

    def try_backward(self) -> None:
        torch.autograd.grad(self._total()[0], self.model.get_parameter("embedding.weight"))

    def _own_losses(self) -> list[float]:
        """Return the model's own loss with unshifted labels, as most classes take them, and with shifted ones."""
        hf_model = self.model.stock
        stand_in = self.model.stock.loss_function
        losses = []
        hf_model.loss_function = self.model.own_loss_function
        for labels in (self.ids, self.targets):
            with seeded(0):
                losses.append(float(self.model.train().run(self.ids, labels=labels.clone()).output.loss))
        hf_model.loss_function = stand_in
        return losses

    def _other_terms(self, head: Callable[[Tensor], Tensor] | None = None) -> Tensor | None:
        """Return the model's loss without its cross-entropy, or None if that cannot be taken out."""
        model = self.model.train()
        losses = []
        for labels in (self.ids, self.other):
            with seeded(0), model.head_as(head) if head else nullcontext():
                losses.append(model.run(self.ids, labels=labels).output.loss)
        return losses[0] if torch.equal(*losses) else None

    def _our_loss(self) -> float:
        model = self.model.train()
        count = int((self.targets != IGNORED).sum())
        model.auxiliary.clear()
        model.auxiliary.begin_pass(1 / count, count)
        with seeded(0), torch.enable_grad():
            total = model.loss(self.ids, self.targets, None, LossSettings(1 / count))[0].detach()
        return float(total) + merge_rows(model.auxiliary.take_rows(total.device), count).get("aux_loss", 0.0)

    def _after_the_head(self, adds_terms: bool) -> dict[str, Any] | None:
        """Return the chunked loss's settings if the logits are cap x tanh(scale x a plain head's output / cap).

        The head is made to put out values of every size, since fresh logits are too small to show a cap.
        """
        head = getattr(self.model, "head", None)
        if type(head) is not nn.Linear or head.bias is not None:
            return None
        raw = torch.linspace(-300, 300, self.ids.numel() * len(head.weight)).view(*self.ids.shape, -1)
        raw[0, 0, :2] = torch.tensor([2.0**-20, 2.0**40])
        with suppress(Exception):
            with self.model.head_as(lambda _: raw.clone()):
                logits = self.logits(self.ids, training=True)
                as_in_evaluation = torch.equal(logits, self.logits(self.ids, training=False))
            scale = float(f"{float(logits[0, 0, 0]) * 2**20:.7g}")
            top = float(logits[0, 0, 1])
            cap = float(f"{top:.7g}") if top < 2**20 else None
            expected = raw * scale if cap is None else cap * torch.tanh(raw * scale / cap)
            needs_logits = adds_terms and self._other_terms(lambda _: raw) != self._other_terms(lambda _: raw / 2)
            if as_in_evaluation and scale > 0 and not needs_logits and torch.allclose(logits, expected, 1e-5, 1e-6):
                return {"chunked_loss": True, "logit_scale": scale, "logit_cap": cap}
        return None

    def _total(self) -> tuple[Tensor, list[Tensor]]:
        model = self.model.train()
        model.auxiliary.begin_pass(1.0, 1)
        with seeded(0):
            total, _, parameters = model.loss_and_parameters(self.ids, self.targets, None, LossSettings(1.0))
        return total, [each for each in parameters if not each.is_meta]


def _agree(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).abs().max() <= TOLERANCE * (other - other.mean((0, 1))).abs().max())


def _checksums(model: AutoModel) -> dict[str, int]:
    real = {name: each.detach() for name, each in state_of(model).items() if not each.is_meta}
    return {name: int(each.float().view(torch.int32).sum()) for name, each in real.items()}


def with_findings(config: Architecture, findings: Findings | None) -> Architecture:
    assert config.counts and config.stock
    counts = config.counts.model_copy(update={"stock": config.stock.model_copy(update={"findings": findings})})
    return config.model_copy(update={"counts": counts})


def _check_config(model: AutoModel, recipe: Recipe) -> None:
    refuse_quantised(model.values, recipe.model.start_from)
    if recipe.runtime.arithmetic == "portable":
        raise InputError("runtime.arithmetic=portable does not cover model.implementation=transformers. Leave it out.")
    if recipe.train.precision == "fp8" and not torch_projections(model):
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
