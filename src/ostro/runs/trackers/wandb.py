"""Sends a run to Weights & Biases.

W&B cannot take a step back. Steps that a resume repeats have the same bits, so they are not sent again. After a
rollback or a recompute they do differ, so each begins a W&B run of its own, in one group. Charts go by a `step` of
ours, because a resume may still owe W&B an evaluation of the last step that it has.
"""

import uuid
from typing import Any

import wandb

from ostro.files import read_json, write_json
from ostro.runs.folder import RunFolder
from ostro.runs.trackers.base import Entry, Tracker, from_evaluation, from_metrics, from_probes

MAX_BINS = 512  # that W&B takes
FINISH_TIMEOUT = 120.0  # seconds for the last uploads; `wandb sync` can send what they leave


class WandB(Tracker):
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._path = run.path / "wandb" / "sent.json"
        self._sent: dict[str, Any] = {"last": {}} | (read_json(self._path) if self._path.exists() else {})
        self._key = ""  # of the W&B run that is open, among this run's
        self._remote: Any = None
        self._attempt = -1
        self._early: list[Entry] = []  # a step's probes come before its metrics, which tell the attempt

    def add(self, entry: Entry) -> None:
        if not entry.totals:
            self._early.append(entry)
            return
        if entry.attempt is not None and entry.attempt != self._attempt:
            self._open(entry.attempt, entry.step)
        elif self._remote is None:
            self._open((self.run.metrics.last() or {}).get("attempt", 0), entry.step)
        for each in [*self._early, entry]:
            self._send(each)
        self._early = []

    def cut_after(self, step: int) -> None:
        self._early = []

    def close(self) -> None:
        remote = self._remote
        self._remote = None
        if remote is not None:
            remote.finish()
            write_json(self._path, self._sent, durable=False)  # only now has it all arrived

    def _open(self, attempt: int, step: int) -> None:
        settings = self.run.recipe.trackers.wandb
        name = self.run.path.name
        assert settings is not None
        self.close()
        self._attempt = attempt
        events = list(self.run.events.undamaged())
        recomputes = sum(event["event"] == "recompute" for event in events)
        self._key = f"{attempt}-{recomputes}" if recomputes else str(attempt)
        if not (identity := next((event["id"] for event in events if event["event"] == "wandb"), None)):
            self.run.record_event("wandb", step - 1, id=(identity := self._sent.get("id", uuid.uuid4().hex[:12])))
        self._remote = wandb.init(
            project=settings.project,
            entity=settings.entity,
            mode=settings.mode,
            id=f"{identity}-{self._key}",
            name=name if self._key == "0" else f"{name} (attempt {self._key})",
            group=f"{name}-{identity}",
            resume="allow",
            dir=self.run.path,
            config=self.run.recipe.plain(),
            reinit="create_new",  # the caller may have a run of their own
            settings=wandb.Settings(
                silent=True,
                console="off",
                finish_timeout=FINISH_TIMEOUT,
                finish_timeout_raises=True,
                x_disable_meta=True,  # which would have the command line, with any secrets in its URLs
            ),
        )
        self._remote.define_metric("*", step_metric="step")
        self._send_what_is_owed(step)

    def _send_what_is_owed(self, step: int) -> None:
        """Send this attempt's lines before a step, from the last that is known to have arrived. A kill loses some."""
        arrived = max(self._sent["last"].get(self._key, [0])[0], self._remote.summary.get("step") or 0, 1)
        lines = [line for line in self.run.metrics.tail_from(arrived) if line.get("attempt", 0) == self._attempt]
        steps = {line["step"] for line in lines if arrived <= line["step"] < step}
        owed: list[Entry] = []
        journals = self.run.probes, self.run.metrics, self.run.evals
        for journal, convert in zip(journals, (from_probes, from_metrics, from_evaluation)):
            owed += [convert(line) for line in journal.tail_from(arrived - 1) if line["step"] in steps]
        for entry in sorted(owed, key=lambda entry: entry.step):
            self._send(entry)

    def _send(self, entry: Entry) -> None:
        values: dict[str, Any] = entry.scalars | {key: float(total) for key, total in entry.totals.items()}
        for tag, (edges, counts) in entry.histograms.items():
            if 0 < len(counts) <= MAX_BINS:
                values[tag] = wandb.Histogram(np_histogram=(counts, edges))
        # Of the last step that was sent, a name from each of its entries.
        last, names = self._sent["last"].get(self._key, (0, []))
        name = min([*entry.scalars, *entry.histograms, *entry.texts], default="")
        if entry.step < last or (entry.step == last and name in names):
            return
        self._remote.log(values | entry.texts | {"step": entry.step})
        self._sent["last"][self._key] = entry.step, [*names, name] if entry.step == last else [name]
