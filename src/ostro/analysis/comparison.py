"""Where two runs part, and why that may be."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ostro.config.differences import differences
from ostro.errors import InputError
from ostro.runs.folder import RunFolder

COMPARED = ("fingerprint", "loss", "grad_norm")


@dataclass(frozen=True)
class Comparison:
    identical: bool  # over the steps that both runs have
    first_differing_step: int | None
    steps_compared: int
    last_steps: tuple[int, int]
    differing: dict[str, tuple[Any, Any]]  # the values that differ at that step
    likely_causes: list[str]


def compare_runs(one: RunFolder, other: RunFolder) -> Comparison:
    first, second = ({line["step"]: [line[key] for key in COMPARED] for line in run.metrics} for run in (one, other))
    shared, ends = sorted(first.keys() & second.keys()), (max(first, default=0), max(second, default=0))
    if not shared:
        raise InputError(f"{one.path} and {other.path} have no step in common to compare.")
    step = next((step for step in shared if first[step] != second[step]), None)
    if step is None:
        return Comparison(True, None, len(shared), ends, {}, [])
    differing = {key: (a, b) for key, a, b in zip(COMPARED, first[step], second[step]) if a != b}
    causes = list(_causes(one, other, step)) or [
        "nothing on record differs, which points to faulty hardware or a bug; `ostro replay` tests each run"
    ]
    return Comparison(False, step, len(shared), ends, differing, causes)


def launch_of(run: RunFolder, step: int) -> dict[str, Any]:
    """The start event of the launch that computed a step."""
    starts = [event for event in run.events if event["event"] == "start" and event["step"] < step]
    return starts[-1] if starts else {}


def setup_differences(one: dict[str, Any], other: dict[str, Any]) -> Iterator[str]:
    """What may change the bits, between two start events."""
    for package, version in one.get("versions", {}).items():
        if version != (theirs := other.get("versions", {}).get(package)):
            yield f"versions: {package} {version} against {theirs}"
    if one.get("hardware") != other.get("hardware"):
        yield f"device: {one.get('hardware')} against {other.get('hardware')}"
    if one.get("device") == "cuda" and one.get("offload") != other.get("offload"):
        yield f"device: offload, which moves the update to the CPU, was {one['offload']} against {other.get('offload')}"
    sizes = ("replicas", "tensor", "pipeline")
    layouts: list[dict[str, Any]] = [
        {key: launch.get(key) for key in ("processes", "shard", "reduce")} | {key: launch.get(key, 1) for key in sizes}
        for launch in (one, other)
    ]
    if layouts[0] != layouts[1] and any(
        each["reduce"] == "native" or max(each[key] for key in sizes) > 1 for each in layouts
    ):
        yield f"layout: the order of sums depends on it, and it was {layouts[0]} against {layouts[1]}"


def _causes(one: RunFolder, other: RunFolder, step: int) -> Iterator[str]:
    if one.facts["tokenizer"] != other.facts["tokenizer"]:
        yield "data: the tokenizers differ"
    elif [source["digest"] for source in one.facts["data"]] != [source["digest"] for source in other.facts["data"]]:
        yield "data: the training files differ"
    for change in differences(one.recipe, other.recipe):
        kind = {"runtime.threads": "threads", "runtime.device": "device"}.get(change.key, "recipe")
        if change.changes_bits:
            yield f"{kind}: {change.key} is {change.old} against {change.new}"
    yield from setup_differences(launch_of(one, step), launch_of(other, step))
