"""Compares a step that is taken again with its line on record."""

import json
from collections.abc import Iterable
from typing import Any

from ostro.files import to_json
from ostro.runs.folder import RunFolder
from ostro.runs.journal import Record
from ostro.train.state import StepRecord

# A skipped step leaves the fingerprint as it was, so its other figures are compared too.
COMPARED = ("tokens_checksum", "lr", "loss", "grad_norm", "fingerprint", "tokens", "flops")


def first_difference(record: StepRecord, line: Record | None) -> str | None:
    """The first key whose value differs. A key that an earlier release did not record is passed over."""
    found = json.loads(to_json(record.line()))
    return next((key for key in COMPARED if line and key in line and line[key] != found[key]), None)


def rollbacks_for(run: RunFolder, lines: Iterable[Record]) -> list[dict[str, Any]]:
    """Those that bear on some steps. A checkpoint knows only of the ones that came before it was saved."""
    own = {event["attempt"]: event["rollback"] for event in run.events if event["event"] == "rollback"}
    listed = [*run.metadata["inherited_rollbacks"], *(own[attempt] for attempt in sorted(own))]
    return listed[: max((line.get("attempt", 0) for line in lines), default=0)]
