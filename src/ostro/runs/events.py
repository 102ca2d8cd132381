"""What follows from a run's events: how its launches differ, whether to restart, and which weights to trust."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from ostro.config.differences import Difference
from ostro.config.fields import Trait
from ostro.config.recipe import Recipe
from ostro.config.schema import has_trait
from ostro.errors import InputError
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record

MAX_FRUITLESS = 3  # launches in a row that fail with no new checkpoint


def changing_bits(changes: list[Difference], *recipes: Recipe) -> list[Difference]:
    """Keep those differences between some recipes that change the bits. Fewer do under the portable arithmetic."""
    portable = all(recipe.runtime.arithmetic == "portable" for recipe in recipes)
    return [
        each for each in changes if each.changes_bits and not (portable and has_trait(each.key, Trait.NO_PORTABLE_BITS))
    ]


def launch_of(run: RunFolder, step: int) -> dict[str, Any]:
    """Return the start event of the launch that computed a step."""
    starts = [event for event in run.events if event["event"] == "start" and event["step"] < step]
    return starts[-1] if starts else {}


def setup_differences(one: dict[str, Any], other: dict[str, Any]) -> Iterator[str]:
    """Yield the differences between two start events that may change the bits."""
    if "portable" in one and "portable" in other:
        if one["portable"] != other["portable"]:
            yield f"arithmetic: version {one['portable']} of the portable arithmetic against {other['portable']}"
        return
    for package, version in one.get("versions", {}).items():
        # A release of Ostro keeps a run's bits, unless its `arithmetic` below says otherwise.
        if version != (theirs := other.get("versions", {}).get(package)) and package != "ostro":
            yield f"versions: {package} {version} against {theirs}"
    kinds = [_on_ranks(launch, "hardware") for launch in (one, other)]
    if kinds[0] != kinds[1]:
        yield f"device: {kinds[0]} against {kinds[1]}"
    results = [_on_ranks(launch, "arithmetic") for launch in (one, other)]
    if all(results) and results[0] != results[1] and one.get("threads") == other.get("threads"):
        yield (
            f"arithmetic: a fixed computation gave {results[0]} against {results[1]}, as it may under another driver, "
            "release of Ostro, or setting such as MKL_CBWR"
        )
    if one.get("device") == "cuda" and one.get("offload") != other.get("offload"):
        yield f"device: offload, which moves the update to the CPU, was {one['offload']} against {other.get('offload')}"
    sizes = ("replicas", "tensor", "pipeline", "context")
    layouts: list[dict[str, Any]] = [
        {key: launch.get(key) for key in ("processes", "shard", "reduce")} | {key: launch.get(key, 1) for key in sizes}
        for launch in (one, other)
    ]
    has_other_reducer = layouts[0]["reduce"] != layouts[1]["reduce"]
    if has_other_reducer or (layouts[0] != layouts[1] and any(map(_orders_sums, layouts))):
        yield f"layout: the order of sums depends on it, and it was {layouts[0]} against {layouts[1]}"


def _orders_sums(layout: dict[str, Any]) -> bool:
    has_native_sums = layout["reduce"] == "native" or (layout["replicas"] > 1 and layout["reduce"] != "exact")
    return has_native_sums or layout["tensor"] * layout["pipeline"] * layout["context"] > 1


def _on_ranks(launch: dict[str, Any], key: str) -> str:
    """Join the distinct values that the ranks had for a key. A start event without ranks has the main rank's."""
    return " and ".join(sorted({rank[key] for rank in launch.get("ranks", [launch]) if key in rank}))


def odd_ranks(launch: dict[str, Any]) -> list[str]:
    """Describe the ranks whose hardware or arithmetic differs from the majority's."""
    keys = ("arithmetic",) if "portable" in launch else ("hardware", "arithmetic")
    kinds = [[rank[key] for key in keys] for rank in launch["ranks"]]
    usual = max(kinds, key=kinds.count)
    return [
        f"rank {number} ({rank['hardware']}, {rank['device']} on {rank['host']})"
        for number, rank in enumerate(launch["ranks"])
        if kinds[number] != usual
    ]


class Device(NamedTuple):
    """A GPU, or on a CPU a process's place among those of its machine."""

    host: str
    local_rank: int
    uuid: str | None = None  # a GPU's, whose number and whose host's name may change

    def is_among(self, others: Iterable["Device"]) -> bool:
        return any(each.uuid == self.uuid if each.uuid else each[:2] == self[:2] for each in others)


def faulty_devices(run: RunFolder) -> set[Device]:
    """Return the devices that a cross-check has ever found to compute wrongly in this run."""
    named = [event for event in run.events.undamaged() if event["event"] == "corruption" and event["decided"]]
    return {Device(each["host"], each["local_rank"], each.get("uuid")) for event in named for each in event["suspects"]}


def open_corruptions(run: RunFolder) -> list[Record]:
    """List the corruption events whose steps have not been recomputed yet."""
    latest_first = reversed(list(run.events.undamaged()))
    recent = takewhile(lambda event: event["event"] != "recompute", latest_first)
    return [event for event in recent if event["event"] == "corruption"]


def last_unsuspected_step(run: RunFolder) -> int | None:
    """Return the step after which a suspect's machine took part, if any corruption is open."""
    if not (corruptions := open_corruptions(run)):
        return None
    hosts = {each["host"] for event in corruptions for each in event["suspects"]}
    starts = [event for event in run.events.undamaged() if event["event"] == "start"]
    if all(event["suspects"] for event in corruptions):
        starts = [each for each in starts if hosts & {rank.get("host") for rank in each.get("ranks", [each])}]
    return min((each["step"] for each in starts), default=run.timeline.origin.step)


def last_failure(run: RunFolder) -> Record:
    """Return the failure event with which the last launch ended, or {} if it recorded none."""
    last = run.last_status_event()
    return last if last and last["event"] == "failure" else {}


def saved_step(run: RunFolder) -> int | None:
    return max((checkpoint.step for checkpoint in run.checkpoints.all()), default=None)


def obstacle_to_restart(run: RunFolder, earlier: list[Record], processes: int) -> str | None:
    """Say why another launch would be in vain, if it would. `earlier` has the same command's restart events."""
    if last_failure(run).get("cause") == "divergence":
        return "it would diverge again"
    now = saved_step(run), processes
    fruitless = list(takewhile(lambda event: (event["checkpoint"], event["processes"]) == now, reversed(earlier)))
    if len(fruitless) >= MAX_FRUITLESS:
        return f"{MAX_FRUITLESS} restarts in a row have saved no new checkpoint"
    return None


def record_restart(run: RunFolder, processes: int, job: str | None = None) -> Record:
    """Record a restart event, and return its details. `job` tells one command's restarts from another's."""
    run.events.cut_after(None)
    failure = last_failure(run)
    details = {"cause": failure.get("cause", "crash"), "rank": failure.get("rank")}
    details |= {"checkpoint": saved_step(run), "processes": processes, "job": job}
    run.record_event("restart", run.last_step(), **details)
    return details


def suspicion(run: RunFolder, step: int, seen: tuple[Path, ...] = ()) -> str | None:
    """Say why the weights of a step may be wrong, if they may."""
    if (sound := last_unsuspected_step(run)) is not None and step > sound:
        return f"{run.path} has met silent corruption, so its weights after step {sound} may be wrong."
    for event in (each for each in run.events.undamaged() if each["event"] == "shared" and each["after"] < step):
        peer = RunFolder(run.path.parent / event["peer"])
        line = peer.metrics.at(event["step"])
        if line and "attempt" not in line and line["fingerprint"] != event["fingerprint"]:
            return (
                f"{run.path} took over steps that {peer.path} has since computed otherwise. Delete it, and sweep again."
            )
        if peer.path not in seen and (reason := suspicion(peer, min(step, event["step"]), (*seen, run.path))):
            return f"{run.path} took over steps of another run. {reason}"
    return None


def refuse_suspect(run: RunFolder, step: int) -> None:
    """Refuse weights that silent corruption may have reached. They may be looked at, but not built on or passed on."""
    if reason := suspicion(run, step):
        raise InputError(f"{reason} Resume it, which recomputes them, or take an earlier step.")


def refuse_foreign(run: RunFolder, checkpoints: list[Checkpoint]) -> None:
    """Refuse checkpoints whose fingerprints differ from the metrics'. A step that the metrics lack passes."""
    saved = {checkpoint.step: checkpoint.manifest["fingerprint"] for checkpoint in checkpoints}
    for line in run.metrics.undamaged():
        if line["step"] in saved and saved[line["step"]] != line["fingerprint"]:
            raise InputError(
                f"{run.checkpoints.at(line['step']).path} has the fingerprint {saved[line['step']]}, and "
                f"{run.metrics.path} has {line['fingerprint']} for that step. One of them is another run's, or "
                "damaged. Put back the run's own, or move that checkpoint away."
            )
