"""The adapter for lm-evaluation-harness."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import numpy as np

from ostro.config.recipe import EvalTask
from ostro.data.downloads import Commits, commit_of, load_pinned
from ostro.errors import InputError, Unavailable, require
from ostro.evals import scoring
from ostro.evals.sampler import SETTINGS, Sampling, Sequence, sample_all
from ostro.evals.scoring import Request, Scorer
from ostro.evals.statistics import PER_ITEM
from ostro.hf.config import IDLE, NEUTRAL, as_list, generation_settings
from ostro.hub import is_outage
from ostro.model.plugin_modules import seeded

if TYPE_CHECKING:
    from lm_eval.api.model import TemplateLM
else:
    TemplateLM = require("lm_eval.api.model", "lm-eval", "An lm-eval task").TemplateLM

_LENGTHS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # the first that is given counts
_OBEYED = {"until", "do_sample", "max_length", *_LENGTHS, *SETTINGS}
_ONLY_IN_SAMPLING = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")
USUAL_LENGTH = 256
USUAL_TOP_K = 50


@dataclass(frozen=True)
class GenerationOptions:
    sampling: Sampling
    until: list[str]
    prompt_room: int  # a longer prompt loses its first tokens
    new_tokens: int
    max_length: int | None  # of the prompt and the new tokens together, in place of `new_tokens`


def read_options(task: dict[str, Any], model: dict[str, Any], window: int) -> GenerationOptions:
    """Validate a task's generation_kwargs, and fill in what they leave open from the model's generation settings."""
    try:
        length = int(next((task[key] for key in _LENGTHS if task.get(key) is not None), USUAL_LENGTH))
        temperature = float(task.get("temperature", 0.0))
        # transformers lets the model's max_new_tokens win over the length that lm-eval asks for.
        own_length = model.get("max_new_tokens")
        new_tokens = length if own_length is None else int(own_length)
        max_length = int(task["max_length"]) if "max_length" in task and own_length is None else None
    except (TypeError, ValueError) as error:
        raise InputError(f"A length or the temperature in generation_kwargs is not a number: {error}.") from None
    if not 0 < length < window:
        raise InputError(
            f"The task generates up to {length} tokens, and the window of {window} must also hold a prompt. "
            f"Set max_gen_toks in its generation_kwargs to between 1 and {window - 1}."
        )
    samples = temperature > 0 if task.get("do_sample") is None else task["do_sample"]
    if not isinstance(samples, bool) or (samples and temperature == 0):
        raise InputError("In generation_kwargs, do_sample is false, or else true with a temperature above 0.")
    until = as_list(task.get("until"))
    if not all(isinstance(stop, str) for stop in until):
        raise InputError(f"In generation_kwargs, until is a list of texts, not {until!r}. Put each in quotes.")
    settings = {"top_k": USUAL_TOP_K} | {key: value for key, value in model.items() if key in NEUTRAL} | task
    for key, value in settings.items():
        unused = key in IDLE or (key in _ONLY_IN_SAMPLING and not samples)
        if key not in _OBEYED and not unused and (key not in NEUTRAL or value not in (None, [], NEUTRAL[key])):
            place = "The task's generation_kwargs" if key in task else "The model's generation settings"
            fix = f"Set it to {NEUTRAL[key]} in the task" if key in NEUTRAL else "Leave it out"
            raise InputError(
                f"{place} have {key} = {value!r}, which Ostro does not implement. "
                f"{fix.replace('None', 'null')}, or run lm-eval on an export."
            )
    if not samples:
        settings |= dict.fromkeys(("top_k", "top_p", "min_p"))
    sampling = Sampling.of(settings | {"temperature": temperature if samples else 0.0})
    return GenerationOptions(sampling, until, window - length, new_tokens, max_length)


class OstroLM(TemplateLM):
    """An Ostro model for lm-eval, which sees one process. Every rank runs the task, and the scorer shares the work."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer

    @property
    def eot_token_id(self) -> int:
        return self.scorer.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return scoring.start_token(self.scorer.tokenizer)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return scoring.encode(self.scorer.tokenizer, string, add_special_tokens)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        if any(tuple(request.args) == ("", "") for request in requests):
            raise InputError("The task has an item with no text at all. Check its doc_to_text and doc_to_target.")
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        for texts, context, target in requests:
            if not context or not target:
                raise InputError(
                    f"The task has an item whose {'continuation' if context else 'context'} gives no tokens, so it "
                    f"cannot be scored: {str(texts)[-120:]}. Check its doc_to_text, doc_to_target and doc_to_choice."
                )
        wanted = [Request(context + target, len(target)) for _, context, target in requests]
        return self.scorer.log_likelihoods(wanted, "lm-eval")

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        documents = [self.tok_encode(request.args[0]) for request in requests]
        return self.scorer.rolling_log_likelihoods(documents, "lm-eval", start=self.prefix_token_id)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        own = generation_settings(self.scorer.tokenizer)
        alike: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            alike.setdefault(repr(request.args[1]), []).append(number)
        texts: dict[int, str] = {}
        for numbers in alike.values():
            options = read_options(requests[numbers[0]].args[1], own, self.scorer.window)
            sequences = [self._sequence(number, requests[number].args[0], options) for number in numbers]
            texts |= zip(numbers, self._generate(sequences, options))
        return [texts[number] for number in range(len(requests))]

    def _sequence(self, key: int, prompt: str, options: GenerationOptions) -> Sequence:
        bos = self.scorer.tokenizer.named_bos
        has_bos = bos is not None and prompt.startswith(bos)
        ids = self.tok_encode(prompt, not has_bos)[-options.prompt_room :] or [self.prefix_token_id]
        length = options.new_tokens if options.max_length is None else options.max_length - len(ids)
        if length < 1:
            raise InputError(f"The task's max_length leaves no room after a prompt of {len(ids)} tokens. Raise it.")
        return Sequence(ids, key, length)

    def _generate(self, sequences: list[Sequence], options: GenerationOptions) -> list[str]:
        scorer, tokenizer = self.scorer, self.scorer.tokenizer
        if scorer.model.config.positions == "rope":  # transformers goes on past the window
            longest = max(len(each.prompt) + each.max_tokens for each in sequences)
            scorer = replace(scorer, window=max(scorer.window, longest))
        stops = [*options.until, tokenizer.eos]
        # lm-eval looks for each stop in the last few tokens alone.
        lookbacks = {stop: len(tokenizer.encode_prompt(stop)) + 2 for stop in stops}

        def has_ended(each: Sequence) -> bool:
            if len(each.prompt) + len(each.tokens) > scorer.window + 1:
                raise InputError(f"max_length or max_new_tokens runs past the window of {scorer.window}. Lower it.")
            stopped = any(stop in tokenizer.decode(each.tokens[-count:]) for stop, count in lookbacks.items())
            return stopped or each.tokens[-1] in options.sampling.eos_token_id

        rows = scorer.model.config.vocab_size if scorer.spare_rows else tokenizer.size
        sample_all(scorer, sequences, options.sampling, rows, has_ended)
        texts = [tokenizer.decode(each.tokens, skip_special_tokens=True) for each in sequences]
        for stop in filter(None, stops):
            texts = [text.partition(stop)[0] for text in texts]
        return texts


class _Asked(Exception):
    """Raised to end a dry run once the task has made its first request."""


class _DryRunLM(OstroLM):
    def __init__(self, window: int) -> None:
        TemplateLM.__init__(self)
        self.window = window

    def loglikelihood(self, *_: Any, **__: Any) -> Any:
        raise _Asked

    loglikelihood_rolling = loglikelihood

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        for request in requests:
            read_options(request.args[1], {}, self.window)
        raise _Asked


def prepare_harness_task(
    task: EvalTask, window: int = sys.maxsize, commits: Commits = commit_of
) -> Callable[[Scorer], dict[str, Any]]:
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    name = spec = task.task.removeprefix("lm-eval:")
    if spec.lower().endswith((".yaml", ".yml")):
        # A file is loaded by its path: by its name, lm-eval would take any file of that name in the folder.
        name, is_group = _name_in(Path(spec))
        manager = TaskManager(include_path=str(Path(spec).parent) if is_group else None, include_defaults=is_group)
    elif name not in (manager := TaskManager()).all_tasks:
        raise InputError(f"lm-eval has no task {name}. `lm-eval ls tasks` lists them.")

    def run(model: OstroLM, limit: int | None) -> Any:
        # Asked for its commit outside a repository, git would complain on the terminal.
        with (
            _as_the_only_process(),
            seeded(0),  # lm-eval's own seeding makes every rank build the same requests, but must not outlast it
            patch("lm_eval.evaluator.get_git_commit_hash", create=True),
            patch("datasets.load_dataset", partial(load_pinned, datasets.load_dataset, commits)),
        ):
            settings: dict[str, Any] = {"bootstrap_iters": 0, "log_samples": True, "torch_random_seed": None}
            return lm_eval.simple_evaluate(model, tasks=[spec], task_manager=manager, limit=limit, **settings)

    try:  # now, rather than hundreds of steps into a run
        with suppress(_Asked):
            run(_DryRunLM(window), 1)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except Exception as error:  # a task's file and its data can fail in any way
        reason = str(error) or "a key that it needs, such as doc_to_text, may be missing or empty."
        kind = Unavailable if is_outage(error) else InputError
        raise kind(f"lm-eval cannot load the task {name}: {type(error).__name__}: {reason}") from None

    def evaluate(scorer: Scorer) -> dict[str, Any]:
        output = run(OstroLM(scorer), task.limit)
        metrics = _metrics(output["results"], name)
        items = _items(output["samples"].get(name, []), metrics)
        return {"protocol": f"lm-eval {lm_eval.__version__}, task {name}"} | metrics | {PER_ITEM: items}

    return evaluate


@contextmanager
def _as_the_only_process() -> Iterator[None]:
    """Hide LOCAL_RANK from lm-eval, which gives results only where that is 0."""
    rank = os.environ.pop("LOCAL_RANK", None)
    try:
        yield
    finally:
        os.environ.update({} if rank is None else {"LOCAL_RANK": rank})


def _name_in(path: Path) -> tuple[str, bool]:
    """Return the name of a task file's task or group, and whether it is a group."""
    from ruamel.yaml import YAML, YAMLError

    if not path.is_file():
        raise InputError(f"There is no lm-eval task file at {path}.")
    try:
        settings = YAML().load(path)  # keeps lm-eval's `!function` tags as plain values
        return str(settings.get("group") or settings["task"]), "group" in settings
    except (YAMLError, AttributeError, KeyError, ValueError, RecursionError):
        raise InputError(f"{path} is not an lm-eval task: it should be YAML with a `task` name.") from None


def _items(samples: list[dict[str, Any]], metrics: dict[str, float]) -> list[dict[str, float]]:
    """Return each document's scores, of those metrics that are their mean."""
    columns = defaultdict(list)
    for sample in samples:
        for metric in (each for each in sample["metrics"] if isinstance(sample[each], Real | np.bool_)):
            columns[_label(metric, sample["filter"])].append(float(sample[metric]))
    means = {key: each for key, each in columns.items() if np.isclose(np.mean(each), metrics.get(key, np.nan))}
    return [dict(zip(means, row)) for row in zip(*means.values())]


def _metrics(results: dict[str, dict[str, Any]], name: str) -> dict[str, float]:
    """Return the task's own metrics, and those of a group's members under `member/metric`."""
    found = {}
    for member, values in results.items():
        for key, value in values.items():
            metric, comma, chosen_filter = key.partition(",")
            if comma and "stderr" not in metric and isinstance(value, int | float):
                found[("" if member == name else f"{member}/") + _label(metric, chosen_filter)] = float(value)
    return found


def _label(metric: str, chosen_filter: str) -> str:
    return ("accuracy" if metric == "acc" else metric) + ("" if chosen_filter == "none" else f",{chosen_filter}")
