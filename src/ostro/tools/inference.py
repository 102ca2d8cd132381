"""`load`, `generate` and `evaluate`: using a model that is not being trained."""

import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from ostro.config.fields import WITHOUT_PLUGINS
from ostro.config.recipe import TASKS, EvalTask, Plugin
from ostro.data.chat.conversations import Conversation, Unusable, chat_of
from ostro.data.formats import flaw
from ostro.errors import InputError, RunError, if_out_of_memory
from ostro.model import cost
from ostro.plugins.loading import loaded, patched_by_script
from ostro.progress import if_slow
from ostro.runtime import machine
from ostro.runtime.launch import launch_or_join
from ostro.setup.models import Model, PathLike, Published, Trained, checkpoint_steps, open_model
from ostro.specs import spec_of
from ostro.tools.text import Lines, table
from ostro.urls import hide, is_url

if TYPE_CHECKING:
    from ostro.evals.scoring import Scorer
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
    return Scorer(model, tokenizer, world, device, source.window, spare_rows=isinstance(source, Published))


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
    source = open_model(model, step)
    from ostro.runtime.determinism import torch_defaults
    from ostro.runtime.world import World

    _refuse_missing_patches(source)
    with loaded(source.plugins(trust_code)), torch_defaults():
        return _scorer(source, World())


@if_out_of_memory("Shorten the prompt, or lower --max-tokens.")
def generate(
    model: "PathLike | Scorer",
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
    if max_tokens < 0 or not 0 <= temperature < math.inf or (top_k is not None and top_k < 1):
        raise InputError("max-tokens and temperature cannot be negative, and top-k is at least 1.")
    if problem := flaw(prompt, raw=False):
        raise InputError(f"The prompt is not valid UTF-8, at character {problem[0] + 1}.")
    asked = _prompt_or_chat(prompt, chat, system)
    scorer = load(model, step=step, trust_code=trust_code) if isinstance(model, str | os.PathLike) else model
    from ostro.evals.generation import generate as sample
    from ostro.runtime.determinism import torch_defaults

    if scorer is model and step is not None:
        raise InputError("A model that is loaded has its step already. Give the step to `load`.")
    with nullcontext() if stream else if_slow(f"Generating up to {max_tokens} tokens."), torch_defaults():
        return sample(scorer, asked, max_tokens, temperature, top_k, seed, stream)


def _prompt_or_chat(prompt: str, chat: Any, system: str | None) -> str | Conversation:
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
    data: PathLike | None = None,
    *,
    step: int | None = None,
    nproc: int | None = None,
    trust_code: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Score a model on a task. The options are those of a recipe's task: limit, window, stride, field and options."""
    return _evaluate(model, [step], _task(model, task, data, options), nproc, trust_code)[0]


def evaluate_checkpoints(
    run: PathLike,
    task: str = "perplexity",
    data: PathLike | None = None,
    *,
    nproc: int | None = None,
    trust_code: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """Run `evaluate` at every checkpoint of a run."""
    return _evaluate(run, [*checkpoint_steps(run)], _task(run, task, data, options), nproc, trust_code)


def _task(model: PathLike, task: str, data: PathLike | None, options: dict[str, Any]) -> EvalTask:
    if task == "perplexity" and not data:
        raise InputError("Name the text to score, as in --data held-out.txt, or choose another --task.")
    if task not in TASKS and os.path.isfile(task):  # noqa: PTH113 (it never raises)
        raise InputError(f"{task} is a file, not a task. Give it as `data`, or as lm-eval:{task} if it is a task file.")
    try:
        values = {"task": task, "data": data and os.fspath(data), **options}
        return EvalTask.model_validate(values, context=None if _may_have_plugins(model) else WITHOUT_PLUGINS)
    except ValidationError as error:
        first = error.errors()[0]
        subject = first["loc"][0] if first["loc"] else "The evaluation"
        raise InputError(f"{subject} {first['msg'].removeprefix('Value error, ').removeprefix('Input ')}.") from None


def _may_have_plugins(model: PathLike) -> bool:
    """Guess whether a run or a checkpoint has plug-ins, without opening it. One behind a URL may have some."""
    path = Path(model).expanduser()
    return is_url(model) or any((folder / "plugins").is_dir() for folder in (path, path.parent.parent))


def _evaluate(
    model: PathLike, steps: list[int | None], task: EvalTask, nproc: int | None, trust_code: bool
) -> list[dict[str, Any]]:
    """Launch the evaluation. As in training, the threads of a process ignore `nproc`, so the bits do too."""
    if not steps:
        raise InputError(f"{model} has no whole checkpoint.")
    source = open_model(model, steps[0])
    device = _device()
    cores = machine.cores()
    threads = cores // min(cores, MAX_CPU_PROCESSES)
    fitting = machine.memory("cpu") // (12 * cost.parameters(source.architecture) + 2**30)
    usual = machine.gpus() if device == "cuda" else max(1, min(cores // threads, fitting))
    if nproc is not None and (nproc < 1 or (device == "cuda" and nproc > usual)):
        raise InputError(f"Cannot evaluate on {nproc} processes here; try {usual}.")
    models = [source.name] if steps == [None] else [hide(os.fspath(model))] * len(steps)
    if task.is_plugin and isinstance(source, Trained) and not task.options:
        own = [each.options for each in source.run.recipe.eval.tasks if each.task == task.task]
        task = task.model_copy(update={"options": own[0] if own else {}})
    order = {"models": list(zip(models, steps)), "task": task.plain(), "threads": threads}
    order["plugins"] = [each.plain() for each in source.plugins(trust_code, asked=task.is_plugin)]
    with if_slow(f"Evaluating {model} on {task.label}."):
        return launch_or_join(evaluate_as_rank, order, nproc or usual)


@if_out_of_memory(f"Lower --window or --nproc. {_OWN_COPY}")
def evaluate_as_rank(
    world: "World",
    models: list[tuple[str, int | None]],
    task: dict[str, Any],
    threads: int,
    plugins: Sequence[dict[str, Any]] = (),
) -> list[dict[str, Any]]:
    from ostro.evals.tasks import prepare_task
    from ostro.runtime.determinism import repeatable

    first = open_model(*models[0], checked=True)
    sources = [first]
    for name, step in models[1:]:  # a run's checkpoints share its recipe and its tokenizer, which are read once
        if isinstance(first, Trained) and name == models[0][0] and step is not None:
            sources.append(Trained(first.run, first.run.checkpoints.at(step)))
        else:
            sources.append(open_model(name, step, checked=True))
    _refuse_missing_patches(first)
    with loaded([Plugin(**each) for each in plugins], RunError):
        run_task = prepare_task(EvalTask(**task), first.window, first.architecture.context)
        with repeatable(world.device(_device()), threads):
            return [source.totals | run_task(_scorer(source, world)) for source in sources]


def describe(results: list[dict[str, Any]]) -> Lines:
    yield f"{results[0]['name']}, window {results[0]['window']}: {results[0]['protocol']}"
    keys = [key for key in results[0] if key not in ("task", "name", "protocol", "window", "flops_non_embedding")]
    if len(results) == 1:
        yield from table([[key, results[0][key]] for key in keys])
    else:
        yield from table([keys, *([result[key] for key in keys] for result in results)])
