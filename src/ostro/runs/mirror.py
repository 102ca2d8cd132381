"""`checkpoint.mirror`: keeps a copy of a run in a store, from a thread, and brings it back if the folder is lost."""

import json
import logging
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ostro.config.fields import is_due
from ostro.config.recipe import Recipe
from ostro.errors import InputError, OstroError
from ostro.files import is_url, write_text
from ostro.progress import SAVE, activity, if_slow
from ostro.runs import remote, retention, run_json
from ostro.runs.checkpoint import MANIFEST, Checkpoint, Damaged
from ostro.runs.folder import RunFolder
from ostro.runs.remote import IDENTITY, name_of
from ostro.runs.store import Store, StoreError

log = logging.getLogger("ostro")
POLL_SECONDS = 0.5
RETRY_WAITS = (1.0, 2.0, 5.0, 15.0, 60.0)  # seconds; the last repeats
MAX_LAST_TRIES = 3  # once training has ended
UPLOAD_TIMEOUT = 600.0  # seconds that one file may then take
STAGING = ".mirror.tmp"


def restore_from_mirror(run: RunFolder, recipe: Recipe) -> None:
    """If the folder is lost, or is an older copy of the run. Permanent checkpoints stay where they are."""
    if not recipe.checkpoint.mirror:
        return
    place = recipe.checkpoint.mirror.removeprefix("file://")
    if not is_url(place) and Path(place).expanduser().resolve() == run.path.resolve():
        raise InputError(f"checkpoint.mirror is the run folder itself, {run.path}. Give a URL, or another folder.")
    try:
        store = Store(recipe.checkpoint.mirror)
        with if_slow(f"Looking for the run in {store.url}."):
            identity = store.read(IDENTITY)
            steps = remote.whole_steps(store)
            record = store.read(run_json.NAME)
            events = store.read(run.events.path.name) or b""
    except StoreError as error:
        if not run.has_begun():
            log.warning("%s. The run begins here, and will not write over one that the mirror may hold.", error)
        return
    is_parents = identity in _parents_identities(recipe)
    is_ours = identity is not None and (identity == _identity(run) or not (run.has_begun() or is_parents))
    if (steps or record is not None) and not is_ours:
        raise InputError(f"{store.url} holds another run than {run.path}. Set another checkpoint.mirror or run_dir.")
    owner = None if run.has_begun() else _folder_on_record(record)
    if owner and owner.has_begun() and _identity(owner) == identity:  # so it is not lost, and this is a second run
        raise InputError(
            f"{store.url} is the mirror of {owner.path}. To train {run.path} as a run of its own, set another "
            "checkpoint.mirror, or null."
        )
    saved = [each.step for each in run.checkpoints.all()]
    own_events = run.events.path.read_bytes() if run.events.path.exists() else b""
    if is_ours and not steps and not run.has_begun():  # its first upload was cut short
        write_text(run.path / IDENTITY, (identity or b"").decode())
    if not steps or (saved and not (steps[-1] > saved[-1] and events.startswith(own_events))):
        return
    log.info("Restoring %s from %s, at step %d.", run.path, store.url, steps[-1])
    remote.download_records(store, run)
    rollbacks = [event["rollback"]["anchor"] for event in run.events.undamaged() if event["event"] == "rollback"]
    wanted = retention.recent(steps, recipe) | {steps[0], *rollbacks}
    remote.download_checkpoints(store, run, [step for step in steps if step in wanted])
    run.events.cut_after(None)
    run.record_event("restored from mirror", steps[-1], mirror=store.url)


def mend_from_mirror(run: RunFolder, step: int) -> bool:
    """Put the mirror's copy in place of a damaged checkpoint. False if it has none of these weights."""
    if not run.recipe.checkpoint.mirror:
        return False
    try:
        store = Store(run.recipe.checkpoint.mirror)
        saved = _entry(store.read(f"{name_of(step)}/{MANIFEST}"), "fingerprint")
        line = run.metrics.at(step)
        if saved is None or store.read(IDENTITY) != _identity(run) or (line and line["fingerprint"] != saved):
            return False
        with activity.waiting(SAVE):
            remote.download_checkpoints(store, run, [step])
    except StoreError as error:
        log.warning("The mirror's checkpoint of step %d could not be fetched. %s", step, error)
        return False
    log.info("Fetched the checkpoint of step %d from %s.", step, store.url)
    run.record_event("restored from mirror", step, mirror=store.url)
    return True


@contextmanager
def mirroring(run: RunFolder) -> Iterator[None]:
    """For the process that holds the run's lock. It watches the folder, so the ranks know nothing of it."""
    if not run.recipe.checkpoint.mirror:
        yield
        return
    mirror = _Mirror(RunFolder(run.path), run.recipe.checkpoint.mirror)
    thread = threading.Thread(target=mirror.work, daemon=True)
    thread.start()
    try:
        yield
    except KeyboardInterrupt:
        mirror.abandoned = True
        raise
    finally:
        mirror.ending.set()
        mirror.heard = time.monotonic()
        with if_slow(f"Waiting for the uploads to {mirror.url}."):
            while thread.is_alive() and not mirror.abandoned and time.monotonic() - mirror.heard < UPLOAD_TIMEOUT:
                thread.join(0.1)
        mirror.abandoned = True
        if not mirror.is_current:
            log.warning("%s is not up to date. The same command again uploads what it lacks.", mirror.url)


class _Mirror:
    """Whenever it stops, the store holds a run that resumes: its journals reach as far as its checkpoints do."""

    def __init__(self, run: RunFolder, url: str) -> None:
        self.run = run
        self.url = url
        self.staging = run.path / STAGING
        self.ending = threading.Event()
        self.abandoned = self.is_current = False
        self.heard = time.monotonic()
        self._manifests: dict[int, bytes | None] = {}  # those in the store
        self._sent: dict[str, tuple[int, int]] = {}  # the size and the time of each record when it was uploaded

    def work(self) -> None:
        mirrored = None
        failures = 0
        last_tries = MAX_LAST_TRIES
        while last_tries and not self.abandoned:
            is_last = self.ending.is_set()
            now = self._local_manifests()
            try:
                if now and (now != mirrored or is_last):
                    self._update()
                    if failures:
                        log.info("The mirror %s is up to date again.", self.url)
                    mirrored = now
                    failures = 0
                if is_last:
                    self.is_current = True
                    return
            except (OstroError, OSError, ValueError) as error:
                if not failures:
                    self._report(error)
                failures += 1
            if is_last:
                last_tries -= 1
                time.sleep(RETRY_WAITS[0])
            elif failures:
                self.ending.wait(RETRY_WAITS[min(failures, len(RETRY_WAITS)) - 1])
            else:
                self.ending.wait(POLL_SECONDS)

    def _report(self, error: Exception) -> None:
        log.warning("The mirror is behind, and is being retried. Training goes on. %s", error)
        with suppress(OSError):
            self.run.record_event("mirror failure", self.run.last_step(), error=str(error))

    def _local_manifests(self) -> dict[int, int]:
        found = {}
        for checkpoint in self.run.checkpoints.all():
            with suppress(OSError):  # it has just been pruned
                found[checkpoint.step] = (checkpoint.path / MANIFEST).stat().st_mtime_ns
        return found

    def _update(self) -> None:
        store = Store(self.url)
        self._claim(store)
        stored = remote.stored_checkpoints(store)
        self._manifests = {
            step: self._manifests.get(step) or store.read(f"{name_of(step)}/{MANIFEST}")
            for step, files in stored.items()
            if MANIFEST in files
        }
        shutil.rmtree(self.staging, ignore_errors=True)
        try:
            local = {each.step: self._hold(each) for each in self.run.checkpoints.all()}
            records = self._copy_records()  # afterwards, so that they reach as far
            for step in self._given_up(local):
                self._delete(store, step, stored.pop(step))
            for name, version in records.items():
                self._upload(store, self.staging / name, name)
                self._sent[name] = version
            for step, checkpoint in sorted(local.items(), reverse=True):
                if checkpoint:
                    self._upload_checkpoint(store, checkpoint, stored.get(step, set()))
        finally:
            shutil.rmtree(self.staging, ignore_errors=True)
        policy = self.run.recipe.checkpoint
        keeps = retention.recent(sorted(self._manifests), self.run.recipe)  # which the folder may have lost
        keeps.add(self.run.metadata["origin"]["step"])
        for step in stored.keys() - local.keys() - keeps:
            if step not in self._manifests or not is_due(policy.permanent, step):
                self._delete(store, step, stored[step])

    def _claim(self, store: Store) -> None:
        if _identity(self.run) is None:
            write_text(self.run.path / IDENTITY, uuid.uuid4().hex)
        theirs = store.read(IDENTITY)
        if theirs is None and store.read(run_json.NAME) is None:
            self._sent.clear()
            self._upload(store, self.run.path / IDENTITY, IDENTITY)
        elif theirs != _identity(self.run):
            raise StoreError(f"{store.url} holds another run, which is left as it is. Set another checkpoint.mirror.")

    def _hold(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """Links to its files, which outlast its pruning. None if the store has it, or if it is gone or damaged."""
        held = Checkpoint(self.staging / name_of(checkpoint.step))
        try:
            manifest = (checkpoint.path / MANIFEST).read_bytes()
            if manifest == self._manifests.get(checkpoint.step):
                return None
            held.path.mkdir(parents=True)
            (held.path / MANIFEST).write_bytes(manifest)
            for name in held.manifest["files"]:
                _link(checkpoint.path / name, held.path / name)
        except (FileNotFoundError, Damaged):
            return None
        return held

    def _copy_records(self) -> dict[str, tuple[int, int]]:
        """Those that have changed. A journal grows while it is uploaded, so it is a copy that goes."""
        files = [path for folder in remote.FOLDERS for path in sorted((self.run.path / folder).rglob("[!.]*"))]
        changed = {}
        for path in filter(Path.is_file, [*files, *(self.run.path / name for name in remote.RECORDS)]):
            name = path.relative_to(self.run.path).as_posix()
            found = path.stat()
            if self._sent.get(name) != (found.st_size, found.st_mtime_ns):
                (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, self.staging / name)
                changed[name] = found.st_size, found.st_mtime_ns
        return changed

    def _given_up(self, local: dict[int, Checkpoint | None]) -> list[int]:
        """The store's checkpoints that are of steps which the run has gone back on, as after a rollback."""
        doubtful = {step for step in self._manifests if step not in local or local[step]}
        doubtful.discard(self.run.metadata["origin"]["step"])
        if not doubtful:
            return []
        copy = self.staging / self.run.metrics.path.name
        lines = RunFolder(self.staging if copy.exists() else self.run.path).metrics.tail_from(min(doubtful))
        recorded = {line["step"]: line["fingerprint"] for line in lines}
        last = lines[-1]["step"] if lines else -1
        saved = {step: _entry(self._manifests[step], "fingerprint") for step in doubtful}
        return [step for step in doubtful if step > last or recorded.get(step, saved[step]) != saved[step]]

    def _upload_checkpoint(self, store: Store, checkpoint: Checkpoint, there: set[str]) -> None:
        folder = name_of(checkpoint.step)
        files = checkpoint.manifest["files"]
        earlier = _entry(self._manifests.get(checkpoint.step), "files") or {}
        lacking = [name for name in files if name not in there or earlier.get(name) != files[name]]
        if lacking:
            if checkpoint.damage():  # which must not take the place of a sound copy
                return
            self._manifests.pop(checkpoint.step, None)
            if MANIFEST in there:
                store.delete(f"{folder}/{MANIFEST}")
        for name in [*lacking, MANIFEST]:
            self._upload(store, checkpoint.path / name, f"{folder}/{name}")
        self._manifests[checkpoint.step] = (checkpoint.path / MANIFEST).read_bytes()
        for name in there - {*files, MANIFEST}:
            store.delete(f"{folder}/{name}")

    def _upload(self, store: Store, path: Path, name: str) -> None:
        if self.abandoned:
            raise StoreError("The launch has ended.")
        store.upload(path, name)
        self.heard = time.monotonic()

    def _delete(self, store: Store, step: int, files: set[str]) -> None:
        self._manifests.pop(step, None)
        for name in sorted(files, key=lambda name: name != MANIFEST):
            store.delete(f"{name_of(step)}/{name}")
        store.delete_if_empty(name_of(step))


def _identity(run: RunFolder) -> bytes | None:
    return (run.path / IDENTITY).read_bytes() if (run.path / IDENTITY).exists() else None


def _folder_on_record(record: bytes | None) -> RunFolder | None:
    """Where the run lay whose run.json this is."""
    path = (_entry(record, "recipe") or {}).get("run_dir")
    return RunFolder(path) if path else None


def _parents_identities(recipe: Recipe) -> list[bytes | None]:
    """`fork.from` is a run or one of its checkpoints."""
    if not recipe.fork:
        return []
    parent = Path(recipe.fork.parent)
    return [_identity(RunFolder(folder)) for folder in (parent, parent.parent.parent)]


def _entry(content: bytes | None, key: str) -> Any:
    with suppress(ValueError, KeyError, TypeError):
        return json.loads(content or b"")[key]
    return None


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except FileNotFoundError:
        raise
    except OSError:  # a file system without hard links
        target.symlink_to(source.absolute())
