"""`compare`: finds the first step at which two runs differ, and the likely cause."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ostro.config.differences import differences, shown
from ostro.config.recipe import TRAINING_KINDS, plugin_uses
from ostro.errors import InputError
from ostro.runs.events import changing_bits, launch_of, odd_ranks, setup_differences
from ostro.runs.folder import RunFolder
from ostro.setup.models import PathLike
from ostro.tools.text import Lines, table

COMPARED = ("fingerprint", "loss", "grad_norm")


@dataclass(frozen=True)
class Comparison:
    identical: bool  # over the steps that both runs have
    first_differing_step: int | None
    steps_compared: int
    last_steps: tuple[int, int]
    differing: dict[str, tuple[Any, Any]]  # the values that differ at that step
    likely_causes: list[str]


def compare(run: PathLike, other: PathLike) -> Comparison:
    """Check whether two runs are bitwise identical, and if not, find the first differing step and its likely cause."""
    return compare_runs(RunFolder.existing(os.fspath(run)), RunFolder.existing(os.fspath(other)))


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
    if result.identical:
        one_end, other_end = result.last_steps
        lengths = "" if one_end == other_end else f" that both have (they end at steps {one_end} and {other_end})"
        yield f"The runs are identical over the {result.steps_compared:,} steps{lengths}."
        return
    yield f"The runs part at step {result.first_differing_step}:"
    yield from table([[key, str(one), str(other)] for key, (one, other) in result.differing.items()])
    yield "Likely cause:"
    yield from (f"  {cause}" for cause in result.likely_causes)
