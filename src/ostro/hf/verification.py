"""Compares Ostro's model with transformers', sub-block by sub-block and at the logits, or with golden logits.

Each of our sub-blocks is fed the reference's own input. Errors then cannot pile up from layer to layer, so a fault as
slight as the wrong form of GELU stands well clear of rounding, and shows only where it is.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ostro.config.architecture import Architecture
from ostro.data.formats import UNPACKING_ERRORS, open_text
from ostro.errors import InputError, require
from ostro.files import replacing
from ostro.hf.families import OWN_CODE, Family
from ostro.hf.tensors import NAMINGS, Naming
from ostro.model.surgery import last_norm_factor
from ostro.model.transformer import Transformer

# Rounding alone takes a right Pythia to 1e-5. Against a live model the sub-blocks are the sharp test.
MAX_KL_LIVE = 1e-3
MAX_KL_GOLDEN = 1e-5
MIN_TOLERANCE = 1e-5  # relative error of a sub-block
NOISE_FACTOR = 10  # times what rounding its input does to a sub-block, which large attention scores make large
NEAR_TIE = 1e-4  # relative; between experts whose scores are this close, rounding may decide
_IN_BLOCK = ("attention_norm", "attention", "attention_post_norm", "mlp_norm", "mlp", "mlp_post_norm")
PROMPTS = ("I love to", "Today is a", "The river that runs through the old town freezes in")


@dataclass
class ReferenceOutputs:
    """A reference model's logits and intermediate outputs for some tokens."""

    tokens: list[int]
    logits: Tensor  # [T, V]
    outputs: dict[str, Tensor] = field(default_factory=dict)  # by our module's name; none in a golden file
    choices: dict[str, Tensor] = field(default_factory=dict)  # each token's experts [T, k], by our top-k module's name


@dataclass
class Agreement:
    kl: list[float] = field(default_factory=list)  # KL(reference || ours) at each position
    max_abs_diff: float = 0.0
    agreeing: int = 0
    errors: dict[str, float] = field(default_factory=dict)
    tolerances: dict[str, float] = field(default_factory=dict)

    @property
    def first_divergence(self) -> str | None:
        return next((name for name, error in self.errors.items() if not error <= self.tolerances[name]), None)


@contextmanager
def quiet(transformers: Any) -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if bars:
            transformers.logging.enable_progress_bar()


@torch.no_grad()
def trace_reference(folder: Path, family: Family, inputs: list[list[int]]) -> list[ReferenceOutputs]:
    """Run transformers with eager attention in fp32. The model is freed on return."""
    transformers = require("transformers", "verify", "Comparing with transformers")
    is_ours = family is OWN_CODE  # whose code has just been written, from plug-ins that the user trusts
    with quiet(transformers):
        reference = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", dtype=torch.float32, use_safetensors=True, trust_remote_code=is_ours
        ).eval()
    outputs, choices = dict[str, Tensor](), dict[str, Tensor]()
    if family.naming:  # or else Ostro runs the same class, and has no sub-blocks of its own to compare
        _watch(reference, NAMINGS[family.naming].in_memory, outputs, choices)
    traces = []
    for tokens in inputs:
        logits = reference(torch.tensor([tokens]), use_cache=False).logits[0]
        traces.append(ReferenceOutputs(tokens, logits, dict(outputs), dict(choices)))
    return traces


def _watch(reference: Any, naming: Naming, outputs: dict[str, Tensor], choices: dict[str, Tensor]) -> None:
    """Have each pass of the reference leave its sub-blocks' outputs and its routers' choices under our names."""

    def keep(name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        output = arguments if name == "embedding" else output
        outputs[name] = output[0] if isinstance(output, tuple) else output

    def keep_choice(name: str, module: nn.Module, arguments: Any) -> None:
        choices[name] = arguments[1]

    layers = range(reference.config.num_hidden_layers)
    for name in ["norm", *(f"blocks.{n}.{part}" for n in layers for part in _IN_BLOCK if part in naming.inner)]:
        reference.get_submodule(naming.module(name)).register_forward_hook(partial(keep, name))
    first = "blocks.0.attention_norm" if "attention_norm" in naming.inner else "blocks.0"
    reference.get_submodule(naming.module(first)).register_forward_hook(partial(keep, "embedding"))
    for mlp in (f"blocks.{n}.mlp" for n in layers):
        if (experts := getattr(reference.get_submodule(naming.module(mlp)), "experts", None)) is not None:
            experts.register_forward_pre_hook(partial(keep_choice, f"{mlp}.router.top_k"))


def tokenize_reference(folder: Path, text: str) -> list[int]:
    transformers = require("transformers", "verify", "Comparing with transformers")
    with quiet(transformers):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return tokenizer.encode(text, add_special_tokens=False)


@torch.no_grad()
def compare(model: Transformer, traces: list[ReferenceOutputs]) -> Agreement:
    agreement = Agreement()
    for trace in traces:
        ids = torch.tensor([trace.tokens])
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if name in trace.choices:
                    hooks.enter_context(module.register_forward_hook(partial(_break_ties, trace.choices[name])))
            _compare_logits(model(ids)[0], trace.logits, agreement)
            if trace.outputs and model.config.is_built_in:
                _compare_sub_blocks(model, ids, trace, agreement)
    return agreement


def _break_ties(theirs: Tensor, module: nn.Module, arguments: tuple[Tensor], ours: Tensor) -> Tensor:
    """Route a token to the reference's experts where, by our own scores, they tie with ours but for rounding."""
    scores = arguments[0]
    theirs = theirs[None].sort(-1).values
    if theirs.shape != ours.shape or theirs.max() >= scores.shape[-1]:
        return ours
    mine, other = (scores.gather(-1, chosen).sort(-1).values for chosen in (ours, theirs))
    return theirs.where(((mine - other).abs() <= NEAR_TIE * mine.abs()).all(-1, keepdim=True), ours)


def _compare_logits(ours: Tensor, theirs: Tensor, agreement: Agreement) -> None:
    """Add the KL and the differences of some logits to `agreement`, in float64: fp32 rounds the KL by about 1e-6."""
    rows = max(1, 2**22 // ours.shape[1])
    for mine, other in zip(ours.split(rows), theirs[:, : ours.shape[1]].split(rows)):
        mine, other = mine.double(), other.double()
        log_p, log_q = other.log_softmax(1), mine.log_softmax(1)
        agreement.kl += (log_p.exp() * (log_p - log_q)).sum(1).clamp(min=0).nan_to_num(torch.inf, torch.inf).tolist()
        agreement.max_abs_diff = max(agreement.max_abs_diff, float((mine - other).abs().nan_to_num(torch.inf).max()))
        agreement.agreeing += int((mine.argmax(1) == other.argmax(1)).sum())


def _relative_error(ours: Tensor, theirs: Tensor) -> float:
    """Return the worst position's relative error, so that a fault that begins past the window is not averaged away."""
    sizes = theirs.norm(dim=-1)
    return float(((ours - theirs).norm(dim=-1) / sizes.clamp(min=float(sizes.median()) or 1e-30)).max())


def _compare_sub_blocks(model: Transformer, ids: Tensor, trace: ReferenceOutputs, agreement: Agreement) -> None:
    generator = torch.Generator().manual_seed(0)

    def note(name: str, error: float, noise: float = 0.0) -> None:
        if not error <= agreement.errors.get(name, -1.0):
            agreement.errors[name] = error
            agreement.tolerances[name] = max(MIN_TOLERANCE, NOISE_FACTOR * noise)

    def swap(name: str, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> Any:
        theirs = trace.outputs[name]
        if name == "embedding":
            note(name, _relative_error(output[0], theirs))
            return theirs, output[1]
        if name == "norm":  # into which an export folds muP's multiplier
            theirs = theirs / last_norm_factor(model.config)
        wobble = 1 + torch.finfo().eps * torch.randn(arguments[0].shape, generator=generator)
        noise = _relative_error(module.forward(arguments[0] * wobble, *arguments[1:]), output)
        note(name, _relative_error(output, theirs), noise)
        return theirs

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name in trace.outputs:
                hooks.enter_context(module.register_forward_hook(partial(swap, name)))
        logits = model(ids)[0]
    note("head", _relative_error(logits, trace.logits[:, : logits.shape[1]]))


def read_golden(path: Path, model: Architecture) -> list[ReferenceOutputs]:
    """Read golden logits in MaxText's format: JSON Lines with `prompt`, `tokens` [T] and `logits` [T][vocabulary]."""
    try:
        with open_text(path, None) as (lines, _):
            traces = [_parse(line, model, f"{path}, line {n}") for n, line in enumerate(lines, 1) if line.strip()]
    except (*UNPACKING_ERRORS, UnicodeError) as error:
        raise InputError(f"Cannot read the golden file {path}: {error}") from None
    if not traces:
        raise InputError(f"The golden file {path} is empty.")
    return traces


def _parse(line: str, model: Architecture, place: str) -> ReferenceOutputs:
    try:
        record = json.loads(line)
        tokens = list(record["tokens"])
        logits = torch.tensor(record["logits"], dtype=torch.float32)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{place}: expected JSON with `tokens` and `logits` ({type(error).__name__}: {error})."
        ) from None
    # More columns than the vocabulary are padding.
    if logits.dim() != 2 or len(logits) != len(tokens) or logits.shape[1] < model.vocab_size:
        raise InputError(f"{place}: the logits are {tuple(logits.shape)}, not ({len(tokens)}, {model.vocab_size}).")
    if not logits[:, : model.vocab_size].isfinite().all():
        raise InputError(f"{place}: a logit is not finite, so this is no reference. Write the file again.")
    if strange := [token for token in tokens if type(token) is not int]:
        raise InputError(f"{place}: the tokens must be whole numbers, and one is {str(strange[0])[:40]!r}.")
    if not all(0 <= token < model.vocab_size for token in tokens) or len(tokens) > model.context:
        raise InputError(f"{place}: the tokens do not fit this model's vocabulary and context.")
    return ReferenceOutputs(tokens, logits)


def write_golden(path: Path, prompts: list[str], traces: list[ReferenceOutputs]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        for prompt, trace in zip(prompts, traces):
            file.write(json.dumps({"prompt": prompt, "tokens": trace.tokens, "logits": trace.logits.tolist()}) + "\n")
