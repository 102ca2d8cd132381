"""`train --profile`: a trace of a few steps from each rank, and where their time went."""

import logging
import os

from torch.profiler import ProfilerActivity, profile

from ostro.runs.folder import RunFolder
from ostro.train.callbacks.interface import Callback, Launch, Step
from ostro.train.trainer import Trainer

log = logging.getLogger("ostro")
WARM_UP, TRACED = 2, 2  # steps; the first of a launch compile and allocate
MAX_SHOWN = 12


class Profiler(Callback):
    """A launch that is too short for the warm-up has its last steps traced."""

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
        """On a GPU the kernels, and otherwise the operators without those that they call."""
        times = {
            event.key: event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
            for event in tracing.key_averages()
            if not event.is_user_annotation and event.device_type.name == self.trainer.device.type.upper()
        }
        longest = sorted(times.items(), key=lambda pair: -pair[1])[:MAX_SHOWN]
        total = sum(times.values()) or 1
        return [f"{time / total:7.1%} {time / 1e3:10.1f} ms  {name[:90]}" for name, time in longest]
