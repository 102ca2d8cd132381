"""Reads a run that lies in a store, laid out as its folder is. A checkpoint counts once it has its manifest."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from ostro.files import scratch_name
from ostro.progress import Progress
from ostro.runs import retention, run_json
from ostro.runs.checkpoint import MANIFEST, OWN_FILE, Checkpoint, Damaged
from ostro.runs.folder import RunFolder
from ostro.runs.store import Store

IDENTITY = ".mirror-id"  # the same in a run folder and in its mirror, so that no run writes over another's
JOURNALS = ("metrics.jsonl", "evals.jsonl", "probes.jsonl", "abandoned.jsonl", "events.jsonl")
RECORDS = (*JOURNALS, "recipe.yaml", run_json.BACKUP, run_json.NAME)  # in the order in which they are copied
FOLDERS = ("tokenizer", "plugins")


def name_of(step: int) -> str:
    return f"checkpoints/step-{step:08}"


def stored_checkpoints(store: Store) -> dict[int, set[str]]:
    """Ostro's files of each step, whole or not."""
    found: dict[int, set[str]] = {}
    for name in store.files("checkpoints"):
        match = re.fullmatch(r"checkpoints/step-(\d{8,})/([^/]+)", name)
        if match and (match[2] == MANIFEST or OWN_FILE.fullmatch(match[2].removesuffix(".part"))):
            found.setdefault(int(match[1]), set()).add(match[2])
    return found


def whole_steps(store: Store) -> list[int]:
    return sorted(step for step, files in stored_checkpoints(store).items() if MANIFEST in files)


def download_records(store: Store, run: RunFolder) -> None:
    """All of a run but its checkpoints. Nothing is replaced until all has arrived."""
    there = set(store.files(depth=1))
    names = [name for folder in FOLDERS for name in store.files(folder) if not name.endswith(".part")]
    names += [name for name in (IDENTITY, *RECORDS) if name in there]
    staging = scratch_name(run.path / "download")
    try:
        for name in names:
            store.download(name, staging / name)
        for name in names:
            (run.path / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(run.path / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def download_checkpoints(store: Store, run: RunFolder, steps: Iterable[int], slot: str | None = None) -> None:
    """With all their files, or those of one slot. Whoever uses them checks their hashes."""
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
            retention.replace(target, staging.path)
        finally:
            shutil.rmtree(staging.path.parent, ignore_errors=True)


def _manifest(checkpoint: Checkpoint) -> bytes | None:
    path = Path(checkpoint.path, MANIFEST)
    return path.read_bytes() if path.exists() else None


def _files_of(checkpoint: Checkpoint, slot: str | None) -> list[str]:
    try:
        return [name for name, entry in checkpoint.manifest["files"].items() if slot in (None, entry["slot"])]
    except Damaged:
        return []
