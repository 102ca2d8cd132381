"""What a Slurm job runs when its training has ended: `python -m ostro.api.requeueing RUN JOB stopped|overrun|failed`.

It exits with 0 if the job is to go back in the queue, and with 3 if it has ended as it should. It says why.
"""

import sys

from ostro.runs import events
from ostro.runs.folder import RunFolder

_DONE = "the run is finished", "a callback has stopped the run"


def obstacle_to_requeue(run: RunFolder, job: str, outcome: str) -> str | None:
    """Return why the job must not be requeued, or else record the requeue and return None."""
    last = run.last_status_event() or {}
    if outcome == "stopped" and last.get("event") == "finish":
        return _DONE[0]
    if outcome == "stopped" and last.get("reason") == "callback":
        return _DONE[1]
    if outcome == "failed" and last.get("cause") == "divergence":
        return "the run would diverge again"
    now = {"checkpoint": events.saved_step(run), "evaluations": sum(1 for _ in run.evals.undamaged())}
    earlier = [event for event in run.events.undamaged() if event["event"] == "requeue" and event["job"] == job]
    recent = earlier[-events.MAX_FRUITLESS :]
    if len(recent) == events.MAX_FRUITLESS and all(now.items() <= event.items() for event in recent):
        return f"{events.MAX_FRUITLESS} jobs in a row have saved no new checkpoint or evaluation"
    if outcome != "overrun":  # in which case the run is still writing
        run.events.cut_after(None)
    run.record_event("requeue", run.last_step(), job=job, outcome=outcome, **now)
    return None


def main(folder: str, job: str, outcome: str) -> None:
    if obstacle := obstacle_to_requeue(RunFolder(folder), job, outcome):
        print(f"Not requeueing: {obstacle}.", file=sys.stderr)
        sys.exit(3 if obstacle in _DONE else 1)
    print(f"Requeueing job {job}, which has {outcome}.", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
