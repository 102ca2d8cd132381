"""What a run's start events say of each launch, and how two launches differ."""

from collections.abc import Iterator
from typing import Any

from ostro.config.differences import Difference
from ostro.config.recipe import Recipe
from ostro.runs.folder import RunFolder

# Under the portable arithmetic these decide no bit.
_SET_UP = {
    "runtime.device",
    "runtime.threads",
    *(f"parallel.{key}" for key in ("tensor", "pipeline", "offload", "replicas")),
}


def changing_bits(changes: list[Difference], *recipes: Recipe) -> list[Difference]:
    """Those of the differences between some recipes that change the bits."""
    portable = all(recipe.runtime.arithmetic == "portable" for recipe in recipes)
    return [change for change in changes if change.changes_bits and not (portable and change.key in _SET_UP)]


def launch_of(run: RunFolder, step: int) -> dict[str, Any]:
    """The start event of the launch that computed a step."""
    starts = [event for event in run.events if event["event"] == "start" and event["step"] < step]
    return starts[-1] if starts else {}


def setup_differences(one: dict[str, Any], other: dict[str, Any]) -> Iterator[str]:
    """What may change the bits, between two start events."""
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
    """The values that the ranks had. A start event without ranks has the main rank's, if any."""
    return " and ".join(sorted({rank[key] for rank in launch.get("ranks", [launch]) if key in rank}))


def odd_ranks(launch: dict[str, Any]) -> list[str]:
    """The ranks that do not compute as most do."""
    keys = ("arithmetic",) if "portable" in launch else ("hardware", "arithmetic")
    kinds = [[rank[key] for key in keys] for rank in launch["ranks"]]
    usual = max(kinds, key=kinds.count)
    return [
        f"rank {number} ({rank['hardware']}, {rank['device']} on {rank['host']})"
        for number, rank in enumerate(launch["ranks"])
        if kinds[number] != usual
    ]
