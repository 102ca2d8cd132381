"""Checkpoints that are whole by their own hashes, and yet not to be trusted: another run's, or a faulty device's."""

from ostro.errors import InputError
from ostro.runs.checkpoint import Checkpoint
from ostro.runs.folder import RunFolder
from ostro.runs.restarts import last_unsuspected_step


def suspicion(run: RunFolder, step: int) -> str | None:
    """Say why the weights of a step may be wrong, if they may."""
    if (sound := last_unsuspected_step(run)) is None or step <= sound:
        return None
    return f"{run.path} has met silent corruption, so its weights after step {sound} may be wrong."


def refuse_suspect(run: RunFolder, step: int) -> None:
    """Such weights may be looked at, but not built on or passed on."""
    if reason := suspicion(run, step):
        raise InputError(f"{reason} Resume it, which recomputes them, or take an earlier step.")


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
