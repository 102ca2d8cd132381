"""Sends a run to Weights & Biases.

W&B cannot take a step back. Steps that a resume repeats have the same bits, so they are not sent again;
after a rollback they do differ, so each attempt is a W&B run of its own, in one group. Charts go
by a `step` of ours, because a resume may still owe W&B an evaluation of the last step that it has.
"""

import uuid
from typing import Any

import wandb

from ostro.files import read_json, write_json
from ostro.runs.folder import RunFolder
from ostro.runs.trackers.entries import Entry, Tracker

MAX_BINS = 512  # that W&B takes
FINISH_TIMEOUT = 120.0  # seconds for the last uploads; `wandb sync` can send what they leave


class WandB(Tracker):
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._path = run.path / "wandb" / "sent.json"
        fresh: dict[str, Any] = {"id": uuid.uuid4().hex[:12], "last": {}}
        self._sent = fresh | (read_json(self._path) if self._path.exists() else {})
        self._remote: Any = None
        self._attempt = -1
        self._early: list[Entry] = []  # a step's probes come before its metrics, which tell the attempt

    def add(self, entry: Entry) -> None:
        if not entry.totals:
            self._early.append(entry)
            return
        if entry.attempt is not None and entry.attempt != self._attempt:
            self._open(entry.attempt)
        elif self._remote is None:
            self._open((self.run.metrics.last() or {}).get("attempt", 0))
        for each in [*self._early, entry]:
            self._send(each)
        self._early = []

    def cut_after(self, step: int) -> None:
        self._early = []

    def close(self) -> None:
        remote = self._remote
        self._remote = None
        self._early = []
        if remote is not None:
            remote.finish()

    def _open(self, attempt: int) -> None:
        settings = self.run.recipe.trackers.wandb
        early = self._early
        name = self.run.path.name
        assert settings is not None
        self.close()
        self._attempt = attempt
        self._early = early
        self._remote = wandb.init(
            project=settings.project,
            entity=settings.entity,
            mode=settings.mode,
            id=f"{self._sent['id']}-{attempt}",
            name=f"{name} (attempt {attempt})" if attempt else name,
            group=f"{name}-{self._sent['id']}",
            resume="allow",
            dir=self.run.path,
            config=self.run.recipe.plain(),
            reinit="create_new",  # the caller may have a run of their own
            settings=wandb.Settings(
                silent=True, console="off", finish_timeout=FINISH_TIMEOUT, finish_timeout_raises=True
            ),
        )
        self._remote.define_metric("*", step_metric="step")

    def _send(self, entry: Entry) -> None:
        values: dict[str, Any] = entry.scalars | {key: float(total) for key, total in entry.totals.items()}
        for tag, (edges, counts) in entry.histograms.items():
            if 0 < len(counts) <= MAX_BINS:
                values[tag] = wandb.Histogram(np_histogram=(counts, edges))
        # Of the last step that was sent, a name from each of its entries.
        last, names = self._sent["last"].get(str(self._attempt), (0, []))
        name = min([*entry.scalars, *entry.histograms, *entry.texts], default="")
        if entry.step < last or (entry.step == last and name in names):
            return
        self._remote.log(values | entry.texts | {"step": entry.step})
        self._sent["last"][str(self._attempt)] = entry.step, [*names, name] if entry.step == last else [name]
        write_json(self._path, self._sent, durable=False)
