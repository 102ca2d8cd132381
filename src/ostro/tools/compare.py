"""`compare`: finds the first step at which two runs differ, the likely cause, and which run is better."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ostro.config.differences import differences, shown
from ostro.config.recipe import TRAINING_KINDS, plugin_uses
from ostro.data.validation import documents_in
from ostro.errors import InputError, OstroError
from ostro.evals.statistics import PER_ITEM, WEIGHTS, PairedDifference, is_lower_better, paired_difference
from ostro.progress import muted
from ostro.runs.events import changing_bits, launch_of, odd_ranks, setup_differences
from ostro.runs.folder import RunFolder
from ostro.setup.models import PathLike
from ostro.tools.inference import evaluate
from ostro.tools.text import Lines, table

COMPARED = ("fingerprint", "loss", "grad_norm")
PASSAGE = 1000  # characters; a few long documents are scored in passages, so that there are items to pair
FEW_DOCUMENTS = 30


@dataclass(frozen=True)
class Verdict:
    metric: str
    scores: tuple[float, float]
    difference: PairedDifference  # the first run's less the second's, paired by item
    better: str | None  # the run, if the interval leaves out zero


@dataclass(frozen=True)
class Comparison:
    identical: bool  # over the steps that both runs have
    first_differing_step: int | None
    steps_compared: int
    last_steps: tuple[int, int]
    differing: dict[str, tuple[Any, Any]]  # the values that differ at that step
    likely_causes: list[str]
    verdict: Verdict | None = None  # if their recipes or their data differ
    note: str | None = None  # on the verdict, or on why there is none


def compare(
    run: PathLike,
    other: PathLike,
    *,
    task: str | None = "perplexity",
    data: PathLike | None = None,
    trust_code: bool = False,
) -> Comparison:
    """Check whether two runs are bitwise identical, and if not, find the first differing step and its likely cause.

    Runs of different recipes are then scored on a `task`, by default on the validation text that they have in common.
    """
    runs = RunFolder.existing(os.fspath(run)), RunFolder.existing(os.fspath(other))
    result = compare_runs(*runs)
    is_asked = bool(data) or task != "perplexity"
    if not task or not (is_asked or (not result.identical and any(_inputs_that_differ(*runs)))):
        return result
    try:
        texts = data or (None if is_asked else _common_validation(runs))
        found = [evaluate(each.path, task, texts, per_item=True, nproc=1, trust_code=trust_code) for each in runs]
        verdict = _verdict(runs, found)
    except OstroError as error:
        if is_asked:
            raise
        return replace(result, note=f"They were not scored. {error}")
    note = "The interval is over items. One seed does not measure seed noise: for that, sweep over seed=0,1,2."
    if found[0]["tokens"] != found[1]["tokens"]:
        note += f" They have trained on {found[0]['tokens']:,} and {found[1]['tokens']:,} tokens."
    return replace(result, verdict=verdict, note=note)


def _common_validation(runs: tuple[RunFolder, RunFolder]) -> list[str]:
    """Return the documents that both runs hold out, as far as the first tokens of each set go."""
    held = []
    for run in runs:
        with muted():
            streams = [each for each in run.batches().corpus.validation.values() if not each.is_chat]
        tokens = (each.read(0, min(each.size, run.recipe.eval.max_tokens)) for each in streams)
        held.append([text for each in tokens for text in documents_in(each, run.tokenizer)])
    theirs = set(held[1])
    if not (texts := [text for text in dict.fromkeys(held[0]) if text in theirs]):
        raise InputError("They have no validation text in common. Name some with --data.")
    if len(texts) >= FEW_DOCUMENTS:
        return texts
    return [text[start : start + PASSAGE] for text in texts for start in range(0, len(text), PASSAGE)]


def _verdict(runs: tuple[RunFolder, RunFolder], found: list[dict[str, Any]]) -> Verdict:
    ours, theirs = (each[PER_ITEM] for each in found)
    by_token = "targets" in ours[0] and runs[0].metadata.tokenizer != runs[1].metadata.tokenizer
    metrics = [key for key in ours[0] if key not in WEIGHTS.values() and not (by_token and key == "loss")]
    if not metrics or len(ours) != len(theirs):
        raise InputError("Their scores do not compare, since their tokenizers or their windows differ.")
    metric = metrics[0]
    difference = paired_difference(ours, theirs, metric)
    better = str(runs[(difference.mean < 0) != is_lower_better(metric)].path) if difference.is_clear else None
    return Verdict(metric, (found[0][metric], found[1][metric]), difference, better)


def compare_runs(one: RunFolder, other: RunFolder) -> Comparison:
    first, second = ({line["step"]: [line[key] for key in COMPARED] for line in run.metrics} for run in (one, other))
    shared = sorted(first.keys() & second.keys())
    ends = (max(first, default=0), max(second, default=0))
    if not shared:
        raise InputError(f"{one.path} and {other.path} have no step in common to compare.")
    step = next((step for step in shared if first[step] != second[step]), None)
    if step is None:
        return Comparison(True, None, len(shared), ends, {}, [])
    differing = {key: (a, b) for key, a, b in zip(COMPARED, first[step], second[step]) if a != b}
    lines = [next(line for line in run.metrics if line["step"] == step) for run in (one, other)]
    causes = list(_causes(one, other, lines))
    if not causes:
        launches = [launch_of(run, step) for run in (one, other)]
        causes = [f"{unexplained(launches, lines, one)}; `ostro replay` tests each run"]
    return Comparison(False, step, len(shared), ends, differing, causes)


def tokens_differ(lines: list[dict[str, Any]]) -> bool:
    """Return whether two records of one step have different token checksums."""
    return len({line["tokens_checksum"] for line in lines if "tokens_checksum" in line}) > 1


def unexplained(launches: list[dict[str, Any]], lines: list[dict[str, Any]], run: RunFolder) -> str:
    """Describe a mismatch that has no cause on record. The hardware is blamed only if all else is ruled out."""
    for launch in launches:
        if "ranks" in launch and (odd := odd_ranks(launch)):
            return f"{odd[0]} computed differently from the other ranks"
    if any(use.kind in TRAINING_KINDS for use in plugin_uses(run.recipe)):
        return (
            "a plug-in may keep state of its own, or read something that is not pinned, such as a file or the clock; "
            "`ostro doctor RECIPE` tests that"
        )
    if all("arithmetic" in launch for launch in launches) and all("tokens_checksum" in line for line in lines):
        return "the recipe, the tokens and the arithmetic are the same, which points to faulty hardware or a bug"
    return "nothing on record differs, but the step's tokens and arithmetic were not recorded, and either may have"


def _causes(one: RunFolder, other: RunFolder, lines: list[dict[str, Any]]) -> Iterator[str]:
    step = lines[0]["step"]
    launches = [launch_of(run, step) for run in (one, other)]
    known = list(_inputs_that_differ(one, other))
    yield from known
    if not known and tokens_differ(lines):
        yield f"data: step {step} had other tokens, so a token file, the cache or the order of the data differed"
    begun = [launch.get("fingerprint") for launch in launches if launch.get("step") == step - 1]
    if not known and len(set(begun)) > 1:
        yield f"weights: the runs had other weights before step {step}"
    yield from setup_differences(*launches)


def _inputs_that_differ(one: RunFolder, other: RunFolder) -> Iterator[str]:
    files, other_files = ([source["digest"] for source in run.metadata.data] for run in (one, other))
    if one.metadata.tokenizer != other.metadata.tokenizer:
        yield "data: the tokenizers differ"
    elif files != other_files:
        has_chats = all(any(source.chat for source in run.recipe.data.train) for run in (one, other))
        has_other_template = has_chats and one.tokenizer.chat_templates != other.tokenizer.chat_templates
        yield "data: the chat templates differ" if has_other_template else "data: the training files differ"
    for change in changing_bits(differences(one.recipe, other.recipe), one.recipe, other.recipe):
        kind = {"runtime.threads": "threads", "runtime.device": "device"}.get(change.key, "recipe")
        yield f"{kind}: {change.key} is {shown(change.key, change.old)} against {shown(change.key, change.new)}"


def describe(result: Comparison) -> Lines:
    yield from _describe_steps(result)
    if verdict := result.verdict:
        gap, (one, other) = verdict.difference, verdict.scores
        interval = " (95%: {:+.4f} to {:+.4f})".format(*gap.interval) if gap.interval else ""
        yield f"\n{verdict.metric} on {gap.pairs:,} items: {one:.4f} against {other:.4f}, or {gap.mean:+.4f}{interval}."
        yield f"{verdict.better} is better." if verdict.better else "These items do not tell which is better."
    if result.note:
        yield result.note


def _describe_steps(result: Comparison) -> Lines:
    if result.identical:
        one_end, other_end = result.last_steps
        lengths = "" if one_end == other_end else f" that both have (they end at steps {one_end} and {other_end})"
        yield f"The runs are identical over the {result.steps_compared:,} steps{lengths}."
        return
    yield f"The runs part at step {result.first_differing_step}:"
    yield from table([[key, str(one), str(other)] for key, (one, other) in result.differing.items()])
    yield "Likely cause:"
    yield from (f"  {cause}" for cause in result.likely_causes)
