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
    lines = [next(line for line in run.metrics if line["step"] == step) for run in (one, other)]
    causes = list(_causes(one, other, lines))
    if not causes:
        launches = [launch_of(run, step) for run in (one, other)]
        causes = [f"{unexplained(launches, lines)}; `ostro replay` tests each run"]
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
    kinds = [_on_ranks(launch, "hardware") for launch in (one, other)]
    if kinds[0] != kinds[1]:
        yield f"device: {kinds[0]} against {kinds[1]}"
    results = [_on_ranks(launch, "arithmetic") for launch in (one, other)]
    if all(results) and results[0] != results[1]:
        yield (
            f"arithmetic: a fixed computation gave {results[0]} against {results[1]}, as it may under another driver, "
            "release of Ostro, or setting such as MKL_CBWR"
        )
    kernels = [launch.get("kernels", {}) for launch in (one, other)]
    for name in sorted(kernels[0] | kernels[1]):
        used = [each.get(name, "plain") for each in kernels]
        if used[0] != used[1]:
            yield f"kernels: Ostro's {name} was {used[0]} against {used[1]}, which round differently"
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


def _on_ranks(launch: dict[str, Any], key: str) -> str:
    """The values that the ranks had. A start event without ranks has the leader's, if any."""
    return " and ".join(sorted({rank[key] for rank in launch.get("ranks", [launch]) if key in rank}))


def odd_ranks(launch: dict[str, Any]) -> list[str]:
    """The ranks that do not compute as most do."""
    kinds = [(rank["hardware"], rank["arithmetic"]) for rank in launch["ranks"]]
    usual = max(kinds, key=kinds.count)
    return [
        f"rank {number} ({rank['hardware']}, {rank['device']} on {rank['host']})"
        for number, rank in enumerate(launch["ranks"])
        if kinds[number] != usual
    ]


def tokens_differ(lines: list[dict[str, Any]]) -> bool:
    """Whether two records of a step show that it had other tokens."""
    return len({line["tokens_checksum"] for line in lines if "tokens_checksum" in line}) > 1


def unexplained(launches: list[dict[str, Any]], lines: list[dict[str, Any]]) -> str:
    """For other bits with no cause on record. The hardware is blamed only if all else is ruled out."""
    for launch in launches:
        if "ranks" in launch and (odd := odd_ranks(launch)):
            return f"{odd[0]} computed differently from the other ranks"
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
    if one.facts["tokenizer"] != other.facts["tokenizer"]:
        yield "data: the tokenizers differ"
    elif [source["digest"] for source in one.facts["data"]] != [source["digest"] for source in other.facts["data"]]:
        yield "data: the training files differ"
    for change in differences(one.recipe, other.recipe):
        kind = {"runtime.threads": "threads", "runtime.device": "device"}.get(change.key, "recipe")
        if change.changes_bits:
            yield f"{kind}: {change.key} is {change.old} against {change.new}"
