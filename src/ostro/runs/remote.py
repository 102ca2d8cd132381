"""Reads a run that lies in a store, laid out as its folder is. A checkpoint counts once it has its manifest."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from ostro.files import scratch_name, to_json
from ostro.progress import Progress
from ostro.runs import record as run_json
from ostro.runs import retention
from ostro.runs.checkpoint import MANIFEST, OWN_FILE, Checkpoint, Damaged, is_sealed
from ostro.runs.folder import FOLDERS, RECORDS, RunFolder
from ostro.runs.journal import Journal, Record
from ostro.runs.store import Store

IDENTITY = ".mirror-id"  # the same in a run folder and in its mirror, so that no run writes over another's
WRITERS = ".writers"  # a numbered file for each launch that has written to a mirror


def name_of(step: int) -> str:
    return f"checkpoints/step-{step:08}"


def stored_checkpoints(store: Store) -> dict[int, set[str]]:
    """Map each step in a store to Ostro's files for it, complete or not."""
    found: dict[int, set[str]] = {}
    for name in store.files("checkpoints"):
        match = re.fullmatch(r"checkpoints/step-(\d{8,})/([^/]+)", name)
        if match and (match[2] == MANIFEST or OWN_FILE.fullmatch(match[2].removesuffix(".part"))):
            found.setdefault(int(match[1]), set()).add(match[2])
    return found


def whole_steps(store: Store) -> list[int]:
    return sorted(step for step, files in stored_checkpoints(store).items() if MANIFEST in files)


def stored_manifest(store: Store, step: int) -> Record | None:
    manifest = _json(store.read(f"{name_of(step)}/{MANIFEST}"))
    return manifest if is_sealed(manifest) else None


class Contents:
    """The contents of a mirror, for comparison with a run folder."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.writers = max((int(name[-8:]) for name in store.files(WRITERS) if name[-8:].isdigit()), default=0)
        self.identity = store.read(IDENTITY)
        self.record = _json(store.read(run_json.NAME))
        self.files = stored_checkpoints(store)
        whole = sorted(step for step, names in self.files.items() if MANIFEST in names)
        self.manifests = {step: manifest for step in whole if (manifest := stored_manifest(store, step))}
        lines = (self.manifests and store.read("events.jsonl")) or b""  # with no checkpoint, they lead nowhere
        self.events = list(Journal(Path(), ["event"]).parse(lines.splitlines()))

    def foreign_file(self) -> str | None:
        """Name a file that a mirror would write over, in a store that is none."""
        names = [name for name in self.store.files(depth=1) if name in RECORDS]
        return next(iter(names + [name for each in (*FOLDERS, "checkpoints") for name in self.store.files(each)]), None)

    def news_for(self, run: RunFolder) -> list[Record]:
        """List the events that another copy of the run folder has put here."""
        return without(self.events, run.events.undamaged())

    def standing(self, run: RunFolder) -> list[int]:
        """List the steps of the complete checkpoints, but for those that a run's own events have given up."""
        events = list(run.events.undamaged())
        since_recompute = takewhile(lambda event: event["event"] != "recompute", reversed(events))
        rollbacks = [event for event in since_recompute if event["event"] == "rollback"]
        recomputed = [event["step"] for event in without(events, self.events) if event["event"] == "recompute"]

        def is_given_up(step: int) -> bool:
            attempt = len(self.manifests[step]["state"]["guard"]["rollbacks"])
            is_rolled_back = any(attempt < each["attempt"] and each["rollback"]["anchor"] < step for each in rollbacks)
            return is_rolled_back or any(step > sound for sound in recomputed)

        return [step for step in sorted(self.manifests) if not is_given_up(step)]

    def supersedes(self, run: RunFolder) -> bool:
        """Tell whether a run must go on from here: it is behind, or another copy has taken it along another way."""
        saved, standing, news = run.checkpoints.all(), self.standing(run), self.news_for(run)
        if not saved or (standing and standing[-1] > saved[-1].step):
            return bool(self.manifests)
        return bool(news) and (
            any(event["event"] == "recompute" for event in news)
            or any(is_off(run, self.manifests[step]) for step in standing)
            or _permanence(self.record) != _permanence(run_json.read(run.path))
        )


def is_off(run: RunFolder, manifest: Record) -> bool:
    """Tell whether a run's metrics end before a checkpoint, or have other weights or another attempt at its step."""
    step = manifest["ledger"]["step"]
    if (line := run.metrics.at(step)) is None:
        return step > run.last_step()
    is_of_an_earlier_attempt = len(manifest["state"]["guard"]["rollbacks"]) < line.get("attempt", 0)
    return is_of_an_earlier_attempt or line["fingerprint"] != manifest["fingerprint"]


def without(events: Iterable[Record], others: Iterable[Record]) -> list[Record]:
    spare = Counter(map(to_json, others))
    kept = []
    for event in events:
        spare[text := to_json(event)] -= 1
        kept += [event] if spare[text] < 0 else []
    return kept


def _permanence(record: Record) -> tuple[object, object]:
    return record.get("permanent"), record.get("recipe", {}).get("checkpoint", {}).get("permanent")


def _json(content: bytes | None) -> Record:
    with suppress(ValueError):
        if isinstance(value := json.loads(content or b""), dict):
            return value
    return {}


@contextmanager
def downloaded_records(store: Store, run: RunFolder) -> Iterator[RunFolder]:
    """Yield all of a run but its checkpoints. It then takes the place of the folder's own."""
    there = set(store.files(depth=1))
    names = [name for folder in FOLDERS for name in store.files(folder) if not name.endswith(".part")]
    names += [name for name in (IDENTITY, *RECORDS) if name in there]
    staging = scratch_name(run.path / "download")
    try:
        for name in names:
            store.download(name, staging / name)
        yield RunFolder(staging)
        for name in names:
            (run.path / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(run.path / name)
        run.reload()
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def download_checkpoints(store: Store, run: RunFolder, steps: Iterable[int], slot: str | None = None) -> None:
    """Download checkpoints with all their files, or those of one slot. Whoever uses them checks their hashes."""
    stored = stored_checkpoints(store)
    for step in steps:
        target = run.checkpoints.at(step)
        is_the_same = target.path.exists() and _manifest(target) == store.read(f"{name_of(step)}/{MANIFEST}")
        if is_the_same and not target.damage(slot=slot):
            continue
        staging = Checkpoint(scratch_name(target.path) / target.path.name)
        try:
            store.download(f"{name_of(step)}/{MANIFEST}", staging.path / MANIFEST)
            names = sorted(stored.get(step, set()).intersection(_files_of(staging, slot)))
            progress = Progress(f"downloading step {step}", len(names), quiet=True)
            for done, name in enumerate(names, 1):
                store.download(f"{name_of(step)}/{name}", staging.path / name)
                progress.update(done)
            if not target.path.exists() or target.damage(slot=slot) or not staging.damage(slot=slot):
                retention.replace(target, staging.path)
        finally:
            shutil.rmtree(staging.path.parent, ignore_errors=True)


def _manifest(checkpoint: Checkpoint) -> bytes | None:
    path = checkpoint.path / MANIFEST
    return path.read_bytes() if path.exists() else None


def _files_of(checkpoint: Checkpoint, slot: str | None) -> list[str]:
    try:
        return [name for name, entry in checkpoint.manifest["files"].items() if slot in (None, entry["slot"])]
    except Damaged:
        return []
