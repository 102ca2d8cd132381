"""An Ostro model as a model of lm-evaluation-harness."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import numpy as np

from ostro.config.recipe import EvalTask
from ostro.errors import InputError, require
from ostro.evals.generation import generate
from ostro.evals.scoring import Request, Scorer
from ostro.progress import Progress

if TYPE_CHECKING:
    from lm_eval.api.model import TemplateLM
else:
    TemplateLM = require("lm_eval.api.model", "lm-eval", "An lm-eval task").TemplateLM

_OUR_NAMES = {"acc": "accuracy"}


class OstroLM(TemplateLM):
    """To lm-eval this is one process. On several ranks each runs the task, and the scorer shares the work."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer = scorer

    @property
    def eot_token_id(self) -> int:
        return self.scorer.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self.scorer.tokenizer.start_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = self.scorer.tokenizer
        return ([] if add_special_tokens is False else tokenizer.prefix) + tokenizer.encode(string)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        wanted = [Request(context + target, len(target)) for _, context, target in requests]
        return self.scorer.log_likelihoods(wanted, "lm-eval")

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        documents = self.scorer.tokenizer.encode_batch([request.args[0] for request in requests])
        return self.scorer.rolling_log_likelihoods(documents, "lm-eval")

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        texts, progress = list[str](), Progress("lm-eval", len(requests), quiet=True)
        for seed, request in enumerate(requests):
            texts.append(self._generate(seed, *request.args))
            progress.update(len(texts))
        return texts

    def _generate(self, seed: int, prompt: str, options: dict[str, Any]) -> str:
        until = options.get("until") or []
        stops = [stop for stop in ([until] if isinstance(until, str) else until) if stop]
        length = options.get("max_gen_toks") or options.get("max_new_tokens") or 256
        temperature = options.get("temperature", 1.0) if options.get("do_sample") else 0.0
        text = generate(
            self.scorer,
            prompt,
            length,
            temperature,
            options.get("top_k"),
            seed,
            lambda text: any(s in text for s in stops),
        )
        return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


class _Asked(Exception):
    """The task has got as far as its first request."""


class _Rehearsal(OstroLM):
    def __init__(self) -> None:
        TemplateLM.__init__(self)

    def loglikelihood(self, *_: Any, **__: Any) -> Any:
        raise _Asked

    loglikelihood_rolling = generate_until = loglikelihood


def prepare_harness_task(task: EvalTask) -> Callable[[Scorer], dict[str, Any]]:
    import lm_eval
    from lm_eval.tasks import TaskManager

    name = task.task.removeprefix("lm-eval:")
    if name.endswith((".yaml", ".yml")):
        if not Path(name).is_file():
            raise InputError(f"There is no lm-eval task file at {name}.")
        manager = TaskManager(include_path=str(Path(name).parent), include_defaults=False)
        name = _task_name(Path(name))
    else:
        manager = TaskManager()
    if name not in manager.all_tasks:
        raise InputError(f"lm-eval has no task {name}. `lm-eval ls tasks` lists them.")

    def run(model: OstroLM, limit: int | None) -> Any:
        # Asked for its commit outside a repository, git would complain on the terminal.
        with _as_the_only_process(), patch("lm_eval.evaluator.get_git_commit_hash", create=True):
            settings: dict[str, Any] = {"bootstrap_iters": 0, "log_samples": False, "torch_random_seed": None}
            return lm_eval.simple_evaluate(model, tasks=[name], task_manager=manager, limit=limit, **settings)

    try:  # now, rather than hundreds of steps into a run
        with suppress(_Asked):
            run(_Rehearsal(), 1)
    except Exception as error:  # a task's file and its data can fail in any way
        raise InputError(f"lm-eval cannot load the task {name}: {type(error).__name__}: {error}") from None

    def evaluate(scorer: Scorer) -> dict[str, Any]:
        output = run(OstroLM(scorer), task.limit)
        return {"protocol": f"lm-eval {lm_eval.__version__}, task {name}"} | _metrics(output["results"], name)

    return evaluate


@contextmanager
def _as_the_only_process() -> Iterator[None]:
    """lm-eval gives results only where LOCAL_RANK is 0. It also seeds the global generators, which makes every
    rank build the same requests, but must not outlast it."""
    rank, states = os.environ.pop("LOCAL_RANK", None), (random.getstate(), np.random.get_state())
    try:
        yield
    finally:
        os.environ.update({} if rank is None else {"LOCAL_RANK": rank})
        random.setstate(states[0])
        np.random.set_state(states[1])


def _task_name(path: Path) -> str:
    from ruamel.yaml import YAML, YAMLError

    try:
        settings = YAML().load(path)  # keeps lm-eval's `!function` tags as plain values
        return str(settings.get("group") or settings["task"])
    except (YAMLError, AttributeError, KeyError):
        raise InputError(f"{path} is not an lm-eval task: it should be YAML with a `task` name.") from None


def _metrics(results: dict[str, dict[str, Any]], name: str) -> dict[str, float]:
    """The task's own metrics, and those of a group's members under `member/metric`."""
    found = {}
    for member, values in results.items():
        for key, value in values.items():
            metric, comma, chosen_filter = key.partition(",")
            if comma and "stderr" not in metric and isinstance(value, int | float):
                label = _OUR_NAMES.get(metric, metric) + ("" if chosen_filter == "none" else f",{chosen_filter}")
                found[label if member == name else f"{member}/{label}"] = float(value)
    return found
