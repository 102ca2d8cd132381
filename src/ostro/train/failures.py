"""How a failed launch is put on record, which is what a restart is decided from. Imports no torch."""

from contextlib import suppress
from typing import Any

from ostro.errors import RankFailure, RunError
from ostro.runs.folder import RunFolder, Superseded
from ostro.train.guard import Diverged


class Corrupted(RunError):
    """Raised on every rank together."""


def cause_of(error: Exception) -> dict[str, Any]:
    if isinstance(error, RankFailure):
        return {"cause": error.cause, "rank": error.rank}
    if isinstance(error, Diverged):
        return {"cause": "divergence"}
    return {"cause": "corruption" if isinstance(error, Corrupted) else "error"}


def record_failure(run: RunFolder, error: Exception) -> bool:
    """For what the main rank could not record itself. False if it had, or if the launch had not got to its start."""
    with suppress(OSError, Superseded):
        if (run.last_status_event() or {}).get("event") == "start":
            run.events.cut_after(None)
            run.record_event("failure", run.last_step(), error=str(error), **cause_of(error))
            return True
    return False
