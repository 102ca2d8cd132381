"""`verify`: checks that Ostro computes the same logits as transformers."""

import importlib.util
import logging
import os
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from ostro.config.data import Source
from ostro.data.readers import Reader
from ostro.data.sources import locate
from ostro.data.tokenizer import Tokenizer
from ostro.errors import InputError, RunError, if_out_of_memory, install_command
from ostro.files import local_path
from ostro.hf import verification
from ostro.hf.verification import MAX_KL_GOLDEN, MAX_KL_LIVE, ReferenceOutputs
from ostro.model import cost
from ostro.model.weights import WeightSource
from ostro.plugins.loading import loaded
from ostro.runtime import machine
from ostro.runtime.determinism import torch_defaults
from ostro.setup.long_context import trained_length
from ostro.setup.models import Model, PathLike, Published, Trained, open_model, tokenizer_of
from ostro.specs import spec_of
from ostro.tools.hf_folder import write_folder
from ostro.tools.text import Lines, table

log = logging.getLogger("ostro")
DEFAULT_LENGTH = 512
PAST_THE_WINDOW = 64  # tokens
_TEXT = (
    "The keeper of the lighthouse wrote down the wind every hour, and after thirty years the ledgers filled a "
    "room. Nobody read them until a student came, in 1974, to ask why the herring had gone.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
)


@dataclass(frozen=True)
class Verification:
    passed: bool
    reference: str
    positions: int
    max_kl: float
    mean_kl: float
    max_abs_diff: float
    top1_agreement: float
    first_divergence: str | None  # a sub-block such as blocks.3.attention; known only against a live model
    sub_block_errors: dict[str, float]
    kl_per_position: list[float]


@if_out_of_memory("Both models are held in fp32, one after the other. Lower --tokens, or use a larger machine.")
@torch_defaults()
def verify(
    model: PathLike,
    *,
    against: PathLike | None = None,
    golden: PathLike | None = None,
    write_golden: PathLike | None = None,
    data: PathLike | None = None,
    field: str | None = None,
    tokens: int | None = None,
    step: int | None = None,
    max_kl: float | None = None,
    trust_code: bool = False,
) -> Verification:
    """Compare Ostro running `model` with transformers running `against` (by default the same model).

    `golden` takes the place of transformers; `write_golden` saves transformers' logits as such a file.
    `data` is text to use in place of the built-in input, `field` its column, and `tokens` the input's length.
    """
    golden_target = local_path(write_golden, "The golden file") if write_golden else None
    source = open_model(model, step)
    if golden is not None:
        if any(option is not None for option in (against, write_golden, data, field, tokens)):
            raise InputError("A golden file brings its own reference and inputs. Leave the other options out.")
        traces = verification.read_golden(Path(golden), source.architecture)
        return _judge(source, source.weights, traces, os.fspath(golden), max_kl, trust_code)

    if field and not data:
        raise InputError("--field names a column of --data. Give both, or neither.")
    reference = source if against is None else open_model(against)
    for key in ("vocab_size", "width"):
        if len({getattr(each.architecture, key) for each in (source, reference)}) > 1:
            raise InputError(f"The two models cannot be compared: their {key} differs.")
    ids = _built_in_tokens(source, reference, tokens)
    if data:
        ids = _tokens_of(Source(path=os.fspath(data), field=field), source.tokenizer, len(ids))
    prompts = _golden_prompts(source) if write_golden else {}
    with tempfile.TemporaryDirectory(prefix="ostro-") as scratch:
        if isinstance(reference, Published):
            folder = reference.folder
        else:
            folder = Path(scratch) / "export"
            with loaded(reference.plugins(trust_code)):
                write_folder(reference, folder, context=reference.architecture.context)
        trace, *short = verification.trace_reference(folder, reference.family, [ids, *prompts.values()])
    if golden_target:
        verification.write_golden(golden_target, list(prompts), short)
    return _judge(source, source.weights, [trace], f"transformers on {reference.name}", max_kl, trust_code)


def _judge(
    source: Model,
    weights: WeightSource,
    traces: list[ReferenceOutputs],
    reference: str,
    max_kl: float | None = None,
    trust_code: bool = False,
) -> Verification:
    if max_kl is None:
        max_kl = MAX_KL_LIVE if traces[0].outputs else MAX_KL_GOLDEN
    with loaded(source.plugins(trust_code)):
        model = spec_of(source.architecture).build(weights)
        model.step = source.totals["step"] if source.architecture.plugin_parts else None
        found = verification.compare(model, traces)
    return Verification(
        passed=found.first_divergence is None and max(found.kl) <= max_kl,
        reference=reference,
        positions=len(found.kl),
        max_kl=max(found.kl),
        mean_kl=sum(found.kl) / len(found.kl),
        max_abs_diff=found.max_abs_diff,
        top1_agreement=found.agreeing / len(found.kl),
        first_divergence=found.first_divergence,
        sub_block_errors=found.errors,
        kl_per_position=found.kl,
    )


def _built_in_tokens(source: Model, reference: Model, length: int | None = None) -> list[int]:
    """Make the default input: a little text and then seeded random tokens, to well past either sliding window."""
    models = source.architecture, reference.architecture
    context = min(model.context for model in models)
    if length is not None and not 0 < length <= context:
        raise InputError(f"The input can have 1 to {context} tokens, not {length}.")
    windows = [model.window + PAST_THE_WINDOW for model in models if model.window and model.window < context]
    length = length or min(context, max([DEFAULT_LENGTH, *windows]))
    tokenizer = tokenizer_of(source)
    draw = random.Random(0)
    size = source.architecture.vocab_size
    text = [token for token in tokenizer.prefix + tokenizer.encode(_TEXT) if token < size] if tokenizer else []
    return (text + [draw.randrange(size) for _ in range(length)])[:length]


def _tokens_of(source: Source, tokenizer: Tokenizer, length: int) -> list[int]:
    ids = tokenizer.prefix
    for part in (part for file in locate(source) for _, parts in Reader(file, source) for part in parts):
        ids += tokenizer.encode(part[: 64 * length])
        if len(ids) >= length:
            break
    if not ids:
        raise InputError(f"There is no text in {source.location}.")
    return ids[:length]


def _golden_prompts(source: Model) -> dict[str, list[int]]:
    if (tokenizer := tokenizer_of(source)) is None:
        return {"": _built_in_tokens(source, source)[:16]}
    return {
        prompt: (tokenizer.prefix + tokenizer.encode(prompt))[: source.architecture.context]
        for prompt in verification.PROMPTS
    }


@torch_defaults()
def check_export(source: Model, folder: Path, dtype: torch.dtype) -> float | None:
    """Verify an export. Return the largest difference from transformers' logits, or None if that cannot be checked."""
    tokens = _built_in_tokens(source, source)
    if source.architecture.positions == "learned":  # the export has only the positions that were trained
        tokens = tokens[: trained_length(source)]
    model = source.architecture
    per_token = 3 * model.vocab_size + 6 * model.layers * model.width + 3 * model.heads * len(tokens)
    if importlib.util.find_spec("transformers") is None:
        log.info("Not verified: that needs transformers. To install it: %s", install_command("verify"))
        return None
    if isinstance(source, Trained) and verification.tokenize_reference(folder, _TEXT) != source.tokenizer.encode(_TEXT):
        raise RunError(
            f"AutoTokenizer imposes its own splitting on a {source.family.class_name}, and so gives other tokens than "
            "training saw. Export with --no-verify, and load the tokenizer with PreTrainedTokenizerFast."
        )
    if 6 * cost.parameters(model) + 4 * per_token * len(tokens) > 0.7 * machine.memory("cpu"):
        log.info("Not verified: the reference would not fit in this machine's memory.")
        return None
    traces = verification.trace_reference(folder, source.family, [tokens])
    weights, spec = source.weights, spec_of(model)
    stays_fp32 = spec.file_tensors(source.family, weights).stays_fp32 if model.stock else lambda *_: False

    def rounded(name: str, rows: range) -> torch.Tensor:
        values = weights(name, rows)
        return values.to(dtype) if values.is_floating_point() and not stays_fp32(name, dtype) else values

    result = _judge(source, rounded, traces, str(folder), trust_code=True)
    if not result.passed:
        raise RunError(
            f"{folder} is written, but transformers computes something else from it, "
            f"first at {result.first_divergence or 'the logits'}."
        )
    return result.max_abs_diff


def describe(result: Verification) -> Lines:
    yield f"{'Passed' if result.passed else 'FAILED'} against {result.reference}, over {result.positions:,} positions."
    worst = result.kl_per_position.index(result.max_kl)
    rows = [
        ["KL", f"max {result.max_kl:.2e} (position {worst}), mean {result.mean_kl:.2e}"],
        ["largest logit difference", f"{result.max_abs_diff:.2e}"],
        ["top-1 agreement", f"{result.top1_agreement:.2%}"],
    ]
    largest: dict[str, tuple[float, str]] = {}
    for name, error in result.sub_block_errors.items():
        kind = name.rpartition(".")[2]
        largest[kind] = max(largest.get(kind, (-1.0, "")), (error, name))
    yield from table(
        rows + [[f"relative error, {kind}", f"{error:.1e} ({name})"] for kind, (error, name) in largest.items()]
    )
    if result.first_divergence:
        error = result.sub_block_errors[result.first_divergence]
        yield f"The first to differ is {result.first_divergence}, by {error:.1e}."
