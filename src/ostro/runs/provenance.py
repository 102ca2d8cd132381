"""A checkpoint that was copied in from another run is whole by its own hashes. Only the metrics tell it apart."""

import logging

from ostro.errors import InputError
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.folder import RunFolder
from ostro.runs.restarts import open_corruptions

log = logging.getLogger("ostro")


def warn_if_corrupted(run: RunFolder) -> None:
    if open_corruptions(run):
        log.warning("%s has met silent corruption, so its checkpoints may be wrong until it is resumed.", run.path)


def refuse_foreign(run: RunFolder, checkpoints: list[Checkpoint]) -> None:
    """A step that the metrics lack is given the benefit of the doubt."""
    saved = {checkpoint.step: checkpoint.manifest["fingerprint"] for checkpoint in checkpoints}
    for line in run.metrics.undamaged():
        if line["step"] in saved and saved[line["step"]] != line["fingerprint"]:
            raise InputError(
                f"{run.checkpoints.at(line['step']).path} has the fingerprint {saved[line['step']]}, and "
                f"{run.metrics.path} has {line['fingerprint']} for that step. One of them is another run's, or "
                "damaged. Put back the run's own, or move that checkpoint away."
            )
