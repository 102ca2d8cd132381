"""`load`, `generate`, `sample`, `score` and `evaluate`: using a model that is not being trained."""

import json
import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pydantic import ValidationError

from ostro.config.fields import WITHOUT_PLUGINS
from ostro.config.recipe import TASKS, EvalTask, Plugin
from ostro.data.chat.conversations import Conversation, Unusable, chat_of
from ostro.data.formats import flaw
from ostro.errors import InputError, RunError, if_out_of_memory
from ostro.model import cost
from ostro.plugins.loading import loaded, patched_by_script
from ostro.progress import if_slow
from ostro.runs.sweep_folder import SweepFolder
from ostro.runtime import machine
from ostro.runtime.launch import launch_or_join
from ostro.setup.models import Model, PathLike, Published, Trained, intact_checkpoints, is_loaded, open_model
from ostro.setup.trusting import pinned
from ostro.specs import spec_of
from ostro.tools.text import Lines, table
from ostro.urls import is_url, redacted

if TYPE_CHECKING:
    from torch import Tensor

    from ostro.evals.generation import Sample
    from ostro.evals.scoring import Scorer
    from ostro.evals.tasks import Evaluate
    from ostro.runtime.world import World

log = logging.getLogger("ostro")
MAX_CPU_PROCESSES = 8
_OWN_COPY = "Each process holds the whole model in fp32; with CUDA_VISIBLE_DEVICES empty, it does so on the CPU."


def _device() -> str:
    return "cuda" if machine.gpus() else "cpu"


def _scorer(source: Model, world: "World") -> "Scorer":
    from ostro.evals.scoring import Scorer

    tokenizer = source.tokenizer
    device = world.device(_device())
    model = spec_of(source.architecture).build(source.weights, device)
    if source.architecture.plugin_parts:
        model.step = source.totals["step"]
    return Scorer(model, tokenizer, world, device, source.window, isinstance(source, Published), source)


def _refuse_missing_patches(source: Model) -> None:
    if not isinstance(source, Trained):
        return
    patched = {name for event in source.run.events.undamaged() for name in event.get("patched", ())}
    if missing := [name for name in patched.difference(patched_by_script()) if name.startswith("ostro.model")]:
        raise InputError(
            f"{source.run.path} was trained by a script that replaced {min(missing)}. Replace it here too, or this "
            "would compute another model."
        )


@if_out_of_memory(_OWN_COPY)
def load(model: PathLike, *, step: int | None = None, trust_code: bool = False) -> "Scorer":
    """Load a model in fp32 with its tokenizer. `.model(ids)` gives logits, and `OstroLM` takes the returned object."""
    if is_loaded(model, step):
        return cast("Scorer", model)
    source = open_model(model, step)
    from ostro.runtime.determinism import torch_defaults
    from ostro.runtime.world import World

    _refuse_missing_patches(source)
    with loaded(source.plugins(trust_code)), torch_defaults():
        return _scorer(source, World())


@if_out_of_memory("Shorten the prompt, or lower --max-tokens.")
def generate(
    model: PathLike,
    prompt: str = "",
    *,
    chat: str | list[dict[str, Any]] | dict[str, Any] | None = None,
    system: str | None = None,
    stream: Callable[[str], None] | None = None,
    max_tokens: int = 128,
    temperature: float = 0.8,
    top_k: int | None = None,
    seed: int = 0,
    step: int | None = None,
    trust_code: bool = False,
) -> str:
    """Generate the text after `prompt`, or the assistant's answer to `chat`. Temperature 0 is greedy decoding.

    A `chat` is a user's message, a list of messages, or a record with `messages` and perhaps `tools`. `stream` is
    called with each piece of the text as it is made. For many prompts, pass what `load` returns.
    """
    if not isinstance(prompt, str):
        raise InputError(f"The prompt is one string, not a {type(prompt).__name__}. Give messages as `chat`.")
    _check_sampling(max_tokens, temperature, top_k)
    asked = _prompt_or_chat(prompt, chat, system)
    scorer = load(model, step=step, trust_code=trust_code)
    from ostro.evals import generation

    with nullcontext() if stream else if_slow(f"Generating up to {max_tokens} tokens."), _computing():
        return generation.generate(scorer, asked, max_tokens, temperature, top_k, seed, stream)


@if_out_of_memory("Give fewer prompts at a time, or lower max_tokens.")
def sample(
    model: PathLike,
    prompts: str | Sequence[Any],
    samples: int = 4,
    max_tokens: int = 32,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    *,
    step: int | None = None,
    trust_code: bool = False,
) -> "list[list[Sample]]":
    """Draw some samples for each prompt, which is a text or a list of messages. Temperature 0 is greedy decoding."""
    _check_sampling(max_tokens, temperature, top_k)
    if samples < 1 or (top_p is not None and not 0 < top_p <= 1):
        raise InputError("samples is at least 1, and top_p is above 0 and at most 1.")
    listed = [prompts] if isinstance(prompts, str) else prompts
    asked = [
        _prompt_or_chat(each, None) if isinstance(each, str) else _prompt_or_chat("", each or []) for each in listed
    ]
    scorer = load(model, step=step, trust_code=trust_code)
    from ostro.evals import generation
    from ostro.evals.sampler import Sampling

    sampling = Sampling.of({"temperature": temperature, "top_k": top_k, "top_p": top_p})
    with _computing():
        return generation.sample(scorer, asked, samples, max_tokens, sampling, seed)


@dataclass(frozen=True)
class Scored:
    tokens: list[int]
    logprobs: list[float]  # of each token; the first follows the tokenizer's start token


def score(
    model: PathLike, texts: str | Sequence[str], *, step: int | None = None, trust_code: bool = False
) -> list[Scored]:
    """Return each text's tokens with their log-probabilities, as the perplexity task scores them."""
    scorer = load(model, step=step, trust_code=trust_code)
    documents = list(map(scorer.tokenizer.encode, _texts(texts)))
    with _computing():
        return list(map(Scored, documents, scorer.token_logprobs(documents)))


def hidden_states(model: PathLike, text: str, *, step: int | None = None, trust_code: bool = False) -> "list[Tensor]":
    """Return the residual stream [tokens, width] before each layer, and then the hidden states after the last norm."""
    import torch

    scorer = load(model, step=step, trust_code=trust_code)
    ids = scorer.tokenizer.prefix + scorer.tokenizer.encode(_texts([text])[0])
    if not 0 < len(ids) <= scorer.window:
        raise InputError(f"The text has {len(ids)} tokens, and the model takes 1 to {scorer.window}.")
    found = []
    with ExitStack() as hooks, _computing(), torch.no_grad():
        for block in scorer.model.blocks:
            hooks.enter_context(block.register_forward_pre_hook(lambda _, given: found.append(given[0][0].clone())))
        last = scorer.model.trunk(torch.tensor([ids], device=scorer.device), None)[0][0]
    return [*found, last]


@contextmanager
def _computing() -> Iterator[None]:
    from ostro.runtime.determinism import fastest_matmuls, torch_defaults

    with torch_defaults(), fastest_matmuls():
        yield


def _texts(given: str | Sequence[str]) -> list[str]:
    texts = [given] if isinstance(given, str) else list(given)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str) or flaw(text, raw=False):
            raise InputError(f"Text {number} is not a string of valid Unicode.")
    return texts


def _check_sampling(max_tokens: int, temperature: float, top_k: int | None) -> None:
    if max_tokens < 0 or not 0 <= temperature < math.inf or (top_k is not None and top_k < 1):
        raise InputError("max-tokens and temperature cannot be negative, and top-k is at least 1.")


def _prompt_or_chat(prompt: str, chat: Any, system: str | None = None) -> str | Conversation:
    if problem := flaw(prompt, raw=False):
        raise InputError(f"The prompt is not valid UTF-8, at character {problem[0] + 1}.")
    if chat is None and system is not None:
        raise InputError("A system message goes with a chat. Give the user's message as --chat.")
    if chat is not None and prompt:
        raise InputError("Give a prompt to go on from, or a chat to answer, not both.")
    try:
        return prompt if chat is None else chat_of(chat, system)
    except Unusable as error:
        raise InputError(f"The chat cannot be used: {error}.") from None


def evaluate(
    model: PathLike,
    task: str = "perplexity",
    data: PathLike | Sequence[str] | None = None,
    *,
    step: int | None = None,
    plugins: Sequence[PathLike] = (),
    nproc: int | None = None,
    trust_code: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Score a model on a task. `data` is a file, or a list of texts. `plugins` may register the task.

    The options are those of a recipe's task: limit, window, stride, field, per_item and options.
    """
    if not is_loaded(model, step) and SweepFolder(model).exists():
        raise InputError(f"{model} is a sweep. Name one of its runs, or score them all with `evaluate_sweep`.")
    with _task(model, task, data, options, plugins) as asked:
        source = cast("Scorer", model).source if is_loaded(model) else open_model(model, step)
        return _evaluate(model, [source], asked, plugins, nproc, trust_code)[0]


def evaluate_checkpoints(
    run: PathLike,
    task: str = "perplexity",
    data: PathLike | Sequence[str] | None = None,
    *,
    plugins: Sequence[PathLike] = (),
    nproc: int | None = None,
    trust_code: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """Run `evaluate` at every checkpoint of a run."""
    with _task(run, task, data, options, plugins) as asked:
        if not (sources := intact_checkpoints(run)):
            raise InputError(f"{run} has no whole checkpoint.")
        return _evaluate(os.fspath(run), sources, asked, plugins, nproc, trust_code)


@contextmanager
def _task(
    model: PathLike, task: str, data: PathLike | Sequence[str] | None, options: dict[str, Any], plugins: object
) -> Iterator[EvalTask]:
    """Validate a task. A list of texts becomes a file, which lasts for the block."""
    if not isinstance(task, str):
        raise InputError("The task is a name, such as perplexity. Give texts as `data`.")
    if task not in TASKS and os.path.isfile(task):  # noqa: PTH113 (it never raises)
        raise InputError(f"{task} is a file, not a task. Give it as `data`, or as lm-eval:{task} if it is a task file.")
    with ExitStack() as cleanup:
        if not isinstance(data, str | os.PathLike | None):
            lines = [f"{json.dumps({'text': each})}\n" for each in _texts(data)]
            data = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ostro-")), "texts.jsonl")
            data.write_text("".join(lines))
        if task == "perplexity" and not data:
            raise InputError("Name the text to score, as in --data held-out.txt, or choose another --task.")
        context = None if plugins or _may_have_plugins(model) else WITHOUT_PLUGINS
        try:
            valid = EvalTask.model_validate({"task": task, "data": data and os.fspath(data)} | options, context=context)
        except ValidationError as error:
            first = error.errors()[0]
            subject = first["loc"][0] if first["loc"] else "The evaluation"
            problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise InputError(f"{subject} {problem}.") from None
        yield valid


def _may_have_plugins(model: PathLike) -> bool:
    """Guess whether a run or a checkpoint has plug-ins, without opening it. One behind a URL may have some."""
    path = Path(model).expanduser()
    return is_url(model) or any((folder / "plugins").is_dir() for folder in (path, path.parent.parent))


def _evaluate(
    model: PathLike,
    sources: Sequence[Model],
    task: EvalTask,
    plugins: Sequence[PathLike],
    nproc: int | None,
    trust_code: bool,
) -> list[dict[str, Any]]:
    """Launch the evaluation. As in training, the threads of a process ignore `nproc`, so the bits do too."""
    source = sources[0]
    device = _device()
    cores = machine.cores()
    threads = cores // min(cores, MAX_CPU_PROCESSES)
    fitting = machine.memory("cpu") // (12 * cost.parameters(source.architecture) + 2**30)
    usual = machine.gpus() if device == "cuda" else max(1, min(cores // threads, fitting))
    if nproc is not None and (nproc < 1 or (device == "cuda" and nproc > usual)):
        raise InputError(f"Cannot evaluate on {nproc} processes here; try {usual}.")
    if task.is_plugin and isinstance(source, Trained) and not task.options:
        options = [each.options for each in source.run.recipe.eval.tasks if each.task == task.task]
        task = task.model_copy(update={"options": options[0] if options else {}})
    own = source.plugins(trust_code or is_loaded(model), asked=task.is_plugin and not plugins)
    given = [pinned(Plugin(path=os.fspath(each))) for each in ([plugins] if isinstance(plugins, str) else plugins)]
    if is_loaded(model):  # which is scored as it now is, in this process
        with loaded([*own, *given], RunError), _computing():
            return [source.totals | _prepared(task, source)(cast("Scorer", model))]
    models = [(str(each.run.path) if isinstance(each, Trained) else each.name, each.totals["step"]) for each in sources]
    order = {"models": models, "task": task.plain(), "threads": threads, "plugins": [p.plain() for p in (*own, *given)]}
    with if_slow(f"Evaluating {redacted(os.fspath(model))} on {task.label}."):
        return launch_or_join(evaluate_as_rank, order, nproc or usual)


@if_out_of_memory(f"Lower --window or --nproc. {_OWN_COPY}")
def evaluate_as_rank(
    world: "World",
    models: list[tuple[str, int | None]],
    task: dict[str, Any],
    threads: int,
    plugins: Sequence[dict[str, Any]] = (),
) -> list[dict[str, Any]]:
    from ostro.runtime.determinism import repeatable

    first = open_model(*models[0], checked=True)
    sources = [first]
    if isinstance(first, Trained):  # any others are its run's checkpoints, which share its recipe and its tokenizer
        sources += [Trained(first.run, first.run.checkpoints.at(step or 0)) for _, step in models[1:]]
    _refuse_missing_patches(first)
    with loaded([Plugin(**each) for each in plugins], RunError):
        run_task = _prepared(EvalTask(**task), first)
        with repeatable(world.device(_device()), threads):
            return [source.totals | run_task(_scorer(source, world)) for source in sources]


def _prepared(task: EvalTask, source: Model) -> "Evaluate":
    from ostro.evals.tasks import prepare_task

    return prepare_task(task, source.window, source.architecture.context)


def describe(result: dict[str, Any] | list[dict[str, Any]]) -> Lines:
    first, *rest = result if isinstance(result, list) else [result]
    yield f"{first['name']}, window {first['window']}: {first['protocol']}"
    hidden = ("task", "name", "protocol", "window", "flops_non_embedding", "per_item")
    keys = [key for key in first if key not in hidden]
    if rest:
        yield from table([keys, *([each[key] for key in keys] for each in (first, *rest))])
        return
    if items := first.get("per_item"):
        yield from table([["item", *items[0]], *([number, *each.values()] for number, each in enumerate(items, 1))])
    yield from table([[key, first[key]] for key in keys])
