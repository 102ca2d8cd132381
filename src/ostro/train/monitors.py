"""The built-in callbacks, which log a launch, write its journals, and profile it."""

import logging
import math
import os
import shlex
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from ostro.config.recipe import TRAINING_KINDS, plugin_uses
from ostro.errors import InputError, OstroError, RankFailure, RunError, nearest
from ostro.model import cost
from ostro.ops.portable.functions import natively
from ostro.plugins.loading import shared_values
from ostro.progress import Progress
from ostro.runs.events import launch_of, setup_differences
from ostro.runs.folder import RunFolder, Superseded, describe_link
from ostro.runtime.launch import Message
from ostro.runtime.machine import peak_of
from ostro.train.callbacks import Callback, CallbackRunner, Fetch, Launch, Step
from ostro.train.guard import Diverged, cause_of
from ostro.train.restoring import describe_launch
from ostro.train.state import StepRecord, TrainResult
from ostro.train.trainer import Trainer

log = logging.getLogger("ostro")
_PARALLEL_DEGREES = ("replicas", "tensor", "pipeline", "expert", "context")
WARM_UP, TRACED = 2, 2  # steps; the first of a launch compile and allocate
MAX_SHOWN = 12
FIRST_STEPS = 4  # a parameter behind a gate that starts at zero gets its first gradient a step or two late


def announce_start(run: RunFolder, trainer: Trainer) -> None:
    """Record and log the start of a launch. Every rank must call it."""
    recipe = run.recipe
    step = trainer.state.step
    launch = describe_launch(trainer)
    fingerprint = trainer.fingerprint()
    peak = peak_of(launch["hardware"], trainer.device, trainer.model.precision)  # on all ranks at once, as they train
    if not trainer.world.is_main:
        return
    if previous := launch_of(run, step):
        for change in setup_differences(previous, launch):
            log.warning("The set-up differs from the last launch's, so the bits may too (%s).", change)
    if patched := launch.get("patched"):
        log.warning("This script has replaced %s, which a resume, a replay and an export will not know.", patched[0])
    run.record_event("start", step, fingerprint=fingerprint, **launch, **peak)
    tokens = sum(stream.size for stream in trainer.batches.streams)
    log.info(
        f"{'Resuming' if previous else 'Starting'} {run.path} at step {step} of {trainer.steps}.\n"
        f"{cost.describe_parameters(recipe.model)}; {tokens:,} tokens of data; {recipe.train.batch_size} x "
        f"{recipe.data.seq_len} tokens a step, in micro-batches of {recipe.train.micro_batch_size}.\n"
        f"{launch['hardware']}, {recipe.train.precision}{', compiled' if recipe.runtime.compile else ''}; "
        f"{trainer.world.size} process(es) of {recipe.runtime.threads} thread(s); shard: {launch['shard']}"
        f"; reduce: {launch['reduce']}"
        f"{''.join(f'; {key}: {launch[key]}' for key in _PARALLEL_DEGREES if launch[key] > 1)}.\n"
        f"Kernels: {', '.join(f'{operation} {name}' for operation, name in launch['kernels'].items())}."
    )
    if previous and run.metadata.lineage:  # a fork that has just begun has said so
        log.info("It is a fork of %s.", "; that is a fork of ".join(map(describe_link, run.metadata.lineage[::-1])))
    if recipe.runtime.compile:
        log.info("The first step compiles, which can take a minute or two.")


def announce_end(run: RunFolder, trainer: Trainer, reason: str, signalled: bool) -> TrainResult:
    """Record the end of a launch, and return its result.

    A launch that had nothing to do leaves no event, unless the one before it died too soon to.
    """
    step = trainer.state.step
    finished = reason == "finished"
    ledger = trainer.batches.timeline.after(step)
    fingerprint = trainer.fingerprint()
    last, results = None, []
    if trainer.world.is_main:
        if run.status() in ("start", "failure"):
            run.record_event("finish" if finished else "stop", step, reason=reason)
        elif finished:
            log.info("This run had finished already. To train anew, choose another run_dir.")
        last = run.metrics.last()
        results = list(run.evals)
    return TrainResult(
        run_dir=str(run.path),
        step=step,
        steps=trainer.steps,
        finished=finished,
        reason=reason,
        tokens=ledger.tokens,
        flops=ledger.flops,
        fingerprint=fingerprint,
        loss=last["loss"] if last and last["step"] == step else None,
        validation={line["name"]: line["loss"] for line in results if line["task"] == "validation"},
        sample=next((line["text"] for line in results if line["task"] == "sample" and line["step"] == step), None),
        report=None,
        signalled=signalled,
    )


def announce_failure(run: RunFolder, trainer: Trainer, error: OstroError | OSError) -> OstroError:
    """Record a failure, and return the error to raise."""
    message = str(error)
    if isinstance(error, OSError):
        message = f"Cannot write {error.filename or run.path}: {error.strerror}. Mend that, and run the command again."
    elif isinstance(error, Diverged):
        first_bad = trainer.state.step - max(0, trainer.state.guard.strikes - 1)
        if trainer.state.loss_scale is not None:
            message += " In fp16 the cause may be an overflow, which bf16 avoids."
        message += f"\nTo see what happened: ostro replay {shlex.quote(str(run.path))} --step {first_bad}"
    if trainer.world.is_main:
        with suppress(OSError, Superseded):
            run.record_event("failure", trainer.state.step, error=message, **cause_of(error))
    if isinstance(error, RankFailure):
        return error
    return type(error)(message) if isinstance(error, OstroError) else RunError(message)


class Recorder(Callback):
    """Writes the run's journals, on the main rank, and shows progress."""

    def __init__(self, run: RunFolder, trainer: Trainer) -> None:
        self.run = run
        self.trainer = trainer

    def on_start(self, launch: Launch) -> None:
        announce_start(self.run, self.trainer)
        self._progress = Progress("training", launch.steps, launch.step)
        # A resume repeats the steps since the checkpoint, whose events are on record already.
        self._known = {self._identity(event) for event in self.run.events} if self.trainer.world.is_main else set()

    def on_evaluation(self, result: dict[str, Any]) -> None:
        if self.trainer.world.is_main:
            self.run.evals.append(result)
            if figures := [f"{key} {value:.4f}" for key, value in result.items() if isinstance(value, float)]:
                label = f"validation ({result['name']})" if result["task"] == "validation" else result["name"]
                log.info("Step %d, %s: %s", result["step"], label, "  ".join(figures))

    def on_step(self, step: Step) -> None:
        record = step.record
        if not self.trainer.world.is_main:
            return
        if record.samples:
            self.run.samples.append({"step": record.step, "groups": record.samples})
        self.run.metrics.append(record.line())
        key = next((key for key in ("reward", "objective") if key in record.logged), "loss")
        figures = f"{key} {record.logged.get(key, record.loss):.4f}  {record.tokens_per_second:,.0f} tokens/s"
        detail = f"step {record.step}/{self.trainer.steps}  {figures}"
        self._progress.update(record.step, detail)
        if record.loss_scale not in (None, self.trainer.loss_scale):
            self._event(
                "loss scale", record, old=record.loss_scale, new=self.trainer.loss_scale, skipped=bool(record.skipped)
            )
        elif record.skipped:
            self._event("skip", record, reason=record.skipped, loss=record.loss, grad_norm=record.grad_norm)
            if not self.trainer.guard.passes_over(self.trainer.state.guard, record.step):
                figures = f"loss {record.loss:.4g}, gradient norm {record.grad_norm:.4g}"
                log.info("Skipped step %d: %s (%s).", record.step, record.skipped, figures)
        self._note_epochs(record)

    def _note_epochs(self, record: StepRecord) -> None:
        batches = self.trainer.batches
        for source, before, after in zip(
            batches.corpus.train, batches.epochs(record.step - 1), batches.epochs(record.step)
        ):
            # A tiny source wraps at every step, so after the first few only doublings are told.
            old, new = math.ceil(before), math.ceil(after)
            if new > max(old, 1) and (old < 4 or (new - 1).bit_length() > (old - 1).bit_length()):
                self._event("epoch", record, source=source.name, epoch=new)
                log.info("Step %d: %s has wrapped round, into epoch %d.", record.step, source.name, new)

    def _event(self, kind: str, record: StepRecord, **details: Any) -> None:
        details["attempt"] = record.attempt
        if self._identity({"event": kind, "step": record.step, **details}) not in self._known:
            self.run.record_event(kind, record.step, **details)

    @staticmethod
    def _identity(event: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(event.get(key) for key in ("event", "step", "attempt", "source"))


class IdleParameters(Callback):
    """Names the parameters that get no gradient in a run's first steps, as when a plug-in forgets to use one."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._idle = {shard.name for shard, settings in trainer.optimizer.parameters if not settings.frozen}
        self._steps = 0

    def on_step(self, step: Step) -> None:
        trainer = self.trainer
        if self._steps >= FIRST_STEPS or step.skipped or not step.grad_norm:
            return
        self._steps += 1
        self._idle -= {shard.name for shard, norm in zip(trainer.layout.shards, trainer.norms) if norm}
        if self._idle and trainer.world.is_main and (self._steps == FIRST_STEPS or step.step == trainer.steps):
            log.warning(
                "No gradient has reached %s in %d step(s), so it is not learning. Use it, or freeze it.",
                *(", ".join(sorted(self._idle)[:MAX_SHOWN]), self._steps),
            )


class Profiler(Callback):
    """`train --profile`: traces a few steps on each rank, and logs where their time went.

    A launch that is too short for the warm-up has its last steps traced.
    """

    def __init__(self, run: RunFolder, trainer: Trainer, stop_at: int | None) -> None:
        self.run = run
        self.trainer = trainer
        self._stop_at = stop_at
        self._on_gpu = trainer.device.type == "cuda"
        self._tracing: profile | None = None

    def on_start(self, launch: Launch) -> None:
        self._last = min(launch.step + WARM_UP + TRACED, launch.steps, self._stop_at or launch.steps)
        self._first: int | None = max(launch.step, self._last - TRACED) + 1

    def before_step(self, step: int) -> None:
        if step == self._first and self._tracing is None:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints notes of its own
            activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if self._on_gpu else [ProfilerActivity.CPU]
            self._tracing = profile(activities=activities, acc_events=True)
            self._tracing.start()

    def on_step(self, step: Step) -> None:
        if step.step == self._last or step.record.diverged:
            self._write()

    def on_end(self, reason: str) -> None:
        self._write()

    def _write(self) -> None:
        tracing = self._tracing
        self._tracing = None
        if tracing is None:
            return
        tracing.stop()
        path = self.run.path / "profile" / f"step-{self._first:08}-rank-{self.trainer.world.rank}.json.gz"
        path.parent.mkdir(exist_ok=True)
        tracing.export_chrome_trace(str(path))
        if self.trainer.world.is_main:
            log.info("Traced steps %d to %d. Open %s in Perfetto.", self._first, self.trainer.state.step, path)
            log.info("\n".join(self._shares(tracing)))
        self._first = None

    def _shares(self, tracing: profile) -> list[str]:
        """List the longest kernels on a GPU, and otherwise the longest operators, without those that they call."""
        times = {
            event.key: event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
            for event in tracing.key_averages()
            if not event.is_user_annotation and event.device_type.name == self.trainer.device.type.upper()
        }
        longest = sorted(times.items(), key=lambda pair: -pair[1])[:MAX_SHOWN]
        total = sum(times.values()) or 1
        return [f"{time / total:7.1%} {time / 1e3:10.1f} ms  {name[:90]}" for name, time in longest]


class OnMainRank(Callback):
    """Calls a user's callbacks on the main rank. The others have no runners, and stand by to send it any tensor."""

    def __init__(self, trainer: Trainer, runners: list[CallbackRunner]) -> None:
        self.trainer = trainer
        self.world = trainer.world
        self.runners = runners
        if any(use.kind in TRAINING_KINDS for use in plugin_uses(trainer.recipe)):
            self.runners = [partial(_only_watching, runner) for runner in runners]
        self._early: list[dict[str, Any]] | None = []  # evaluations that a resume made up for, before the start

    def on_start(self, launch: Launch) -> None:
        self._tell("on_start", asdict(launch) | {"run_dir": str(launch.run_dir)})
        for result in self._early or ():
            self._tell("on_evaluation", result)
        self._early = None

    def before_step(self, step: int) -> None:
        self._tell("before_step", step)

    def on_step(self, step: Step) -> None:
        if not self.world.is_main:
            while request := self.world.broadcast(None):
                step.fetch(*request)
            return

        def fetch(kind: str, name: str) -> Tensor:
            if name not in (names := self.trainer.layout.specs):
                raise KeyError(f"There is no parameter {name}. Did you mean {nearest(name, names)}?")
            return step.fetch(*self.world.broadcast([kind, name]))

        states = self.trainer.state.callbacks
        for runner in self.runners:
            with natively():
                reply = runner({"hook": "on_step", "value": asdict(step.record), "states": states}, fetch)
            step.record.log(reply["logged"])
            step.wants_stop |= reply["stop"]
            states.update({name: state for name, state in reply["states"].items() if state or name in states})
        self.world.broadcast(None)

    def on_evaluation(self, result: dict[str, Any]) -> None:
        if self._early is None:
            self._tell("on_evaluation", result)
        else:
            self._early.append(result)

    def on_end(self, reason: str) -> None:
        self._tell("on_end", reason)

    def _tell(self, hook: str, value: Any) -> None:
        event: Message = {"hook": hook, "value": value}
        for runner in self.runners:
            with natively():
                runner(event, self.trainer.whole)


def _only_watching(runner: CallbackRunner, event: Message, fetch: Fetch) -> Message:
    """Run a callback, and refuse it if it changes a value that plug-ins share."""
    before = shared_values()
    reply = runner(event, fetch)
    if changed := [name for name, value in shared_values().items() if before.get(name) != value]:
        raise InputError(
            f"A callback has changed {changed[0]}, which the other ranks and a replay would not see. A module or a "
            "loss reads the step from `extend.current_step()`, and a callback keeps its own values in `step.state`."
        )
    return reply
