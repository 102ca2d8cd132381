"""What the doctor reports."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

MAX_NAMED = 8  # ranks named in a sentence


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "warning", "failed", "skipped"]
    measured: str  # or why nothing was
    advice: str | None = None  # what to do, unless it passed
    ranks: list[int] = field(default_factory=list)  # those under suspicion
    figures: dict[str, Any] = field(default_factory=dict)  # the numbers behind `measured`


@dataclass(frozen=True)
class Diagnosis:
    passed: bool  # no check failed
    checks: list[Check]


@dataclass(frozen=True)
class RankInfo:
    rank: int
    host: str
    device: str
    hardware: str
    versions: dict[str, str]
    shares_device: bool  # its GPU or its cores, with other ranks

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.host}, {self.device})"


def listed(items: Iterable[object]) -> str:
    words = list(map(str, items))
    rest = f" and {len(words) - MAX_NAMED} more" if len(words) > MAX_NAMED else ""
    return ", ".join(words[:MAX_NAMED]) + rest


def count_ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"
