"""`checkpoint.mirror`: keeps a copy of a run in a store, from a thread, and brings it back if the folder is behind.

A launch first makes sure that the mirror holds nothing that its folder lacks, and then takes the next number in
`.writers`. It writes only for as long as no later number exists.
"""

import logging
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ostro.config.recipe import Recipe
from ostro.errors import InputError, OstroError, RunError
from ostro.files import replacing, write_text
from ostro.progress import SAVE, activity, if_slow
from ostro.runs import record, remote, retention
from ostro.runs.checkpoint import MANIFEST, Checkpoint, Damaged
from ostro.runs.folder import RunFolder, Superseded
from ostro.runs.journal import Journal, Record
from ostro.runs.remote import IDENTITY, WRITERS, Contents, is_off, name_of, without
from ostro.runs.store import Store, StoreError
from ostro.urls import is_url

log = logging.getLogger("ostro")
POLL_SECONDS = 0.5
RETRY_WAITS = (1.0, 2.0, 5.0, 15.0, 60.0)  # seconds; the last repeats
MAX_TRIES = 4  # while no training goes on
UPLOAD_TIMEOUT = 600.0  # seconds of a store's silence, once training has ended
STAGING = ".mirror.tmp"
_SAME_STATE = ("fingerprint", "state")  # of two manifests, whatever ranks saved them


def restore_from_mirror(run: RunFolder, recipe: Recipe) -> None:
    """Bring a folder that is lost or stale up to its mirror. Permanent checkpoints stay where they are."""
    if not (url := recipe.checkpoint.mirror):
        return
    if not is_url(place := url.removeprefix("file://")) and Path(place).expanduser().resolve() == run.path.resolve():
        raise InputError(f"checkpoint.mirror is the run folder itself, {run.path}. Give a URL, or another folder.")
    if (found := _look(run, url)) is None:
        return
    _refuse_anothers(found, run, recipe)
    if found.identity and not found.manifests and not run.has_begun():  # its first upload was cut short
        write_text(run.path / IDENTITY, found.identity.decode())
    if found.supersedes(run):
        _restore(found, run, recipe)
    elif found.news_for(run):
        _write_events(run, [*found.events, *without(run.events.undamaged(), found.events)])


def _look(run: RunFolder, url: str) -> Contents | None:
    """Read the mirror's contents, with retries. Return None if it is unreachable and the folder has checkpoints."""
    for wait in (*RETRY_WAITS[: MAX_TRIES - 1], None):
        try:
            with if_slow(f"Looking for the run in {url}."):
                return Contents(Store(url))
        except StoreError as error:
            if run.checkpoints.all():
                break
            if wait is None:
                raise RunError(
                    f"{error}. It may hold this run, so none is begun. Try again, or set checkpoint.mirror=null."
                ) from None
            time.sleep(wait)
    return None


def _refuse_anothers(found: Contents, run: RunFolder, recipe: Recipe) -> None:
    url = found.store.url
    if found.identity is None:
        if name := found.foreign_file():
            raise InputError(f"{url} holds another run or other files, such as {name}. Set another checkpoint.mirror.")
    elif found.identity != _identity(run) and (run.has_begun() or found.identity in _parents_identities(recipe)):
        raise InputError(f"{url} holds another run than {run.path}. Set another checkpoint.mirror or run_dir.")
    elif not run.has_begun():
        owner = RunFolder(found.record.get("recipe", {}).get("run_dir") or run.path)
        if owner.has_begun() and _identity(owner) == found.identity:  # so this is a second run
            raise InputError(
                f"{url} is the mirror of {owner.path}. To train {run.path} as a run of its own, set another "
                "checkpoint.mirror, or null."
            )


def _restore(found: Contents, run: RunFolder, recipe: Recipe) -> None:
    """Download the run from its mirror. The folder's own state is set aside, but for its corruption events."""
    store, steps = found.store, sorted(found.manifests)
    log.info("Restoring %s from %s, at step %d.", run.path, store.url, steps[-1])
    run.refuse_other_files(bool(recipe.plugins))
    with remote.downloaded_records(store, run) as theirs:
        events = list(theirs.events.undamaged())
        findings = [event for event in without(run.events.undamaged(), events) if event["event"] == "corruption"]
        _write_events(theirs, events + findings)
        retention.set_aside(run, [each for each in run.checkpoints.all() if _is_off_or_damaged(theirs, each)])
    rollbacks = [event["rollback"]["anchor"] for event in run.events.undamaged() if event["event"] == "rollback"]
    wanted = retention.recent(steps, recipe) | {steps[0], *rollbacks}
    remote.download_checkpoints(store, run, [step for step in steps if step in wanted])
    run.record_event("restored from mirror", steps[-1], mirror=store.url)


def _is_off_or_damaged(run: RunFolder, checkpoint: Checkpoint) -> bool:
    with suppress(Damaged):
        return is_off(run, checkpoint.manifest)
    return True


def mend_from_mirror(run: RunFolder, step: int) -> bool:
    """Put the mirror's copy in place of a damaged checkpoint. Return False if it has none of these weights."""
    if not run.recipe.checkpoint.mirror:
        return False
    try:
        store = Store(run.recipe.checkpoint.mirror)
        saved = remote.stored_manifest(store, step)
        if not saved or store.read(IDENTITY) != _identity(run) or is_off(run, saved):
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
    """Upload the run in the background, from the process that holds its lock. The ranks know nothing of it."""
    if not run.recipe.checkpoint.mirror:
        yield
        return
    mirror = Mirror(RunFolder(run.path, run.writer), run.recipe.checkpoint.mirror)
    thread = threading.Thread(target=mirror.work, daemon=True)
    thread.start()
    try:
        yield
    except KeyboardInterrupt:
        mirror.abandoned = True
        raise
    finally:
        mirror.ending.set()
        with if_slow(f"Waiting for the uploads to {mirror.url}."):
            while thread.is_alive() and not mirror.abandoned and mirror.silence() < UPLOAD_TIMEOUT:
                thread.join(0.1)
        mirror.abandoned = True
    run.check_writer()
    if not mirror.is_current:
        raise RunError(
            f"{run.path} is saved, but its mirror is not up to date. The same command again uploads what it lacks. "
            f"{mirror.failure or f'{mirror.url} has stopped answering.'}"
        )


class Mirror:
    """The writer of a mirror. Whenever it stops, the store holds a run that resumes."""

    def __init__(self, run: RunFolder, url: str) -> None:
        self.run = run
        self.url = url
        self.staged = RunFolder(run.path / STAGING)  # copies of the records, and links to checkpoints' files
        self.ending = threading.Event()
        self.abandoned = self.is_current = False
        self.failure: Exception | None = None
        self._store: Store | None = None
        self._found: Contents | None = None
        self._number = 0  # among the writers
        self._sent: dict[str | int, tuple[int, int]] = {}  # the version of each record and manifest in the store

    def silence(self) -> float:
        since = self._store and self._store.silent_since
        return time.monotonic() - since if since else 0

    def work(self) -> None:
        mirrored, failures, last_tries = None, 0, 0
        while last_tries < MAX_TRIES and not self.abandoned:
            is_last = self.ending.is_set()
            try:
                now = _version(self.run.checkpoints.path), sorted(self.run.checkpoints.path.glob("step-*"))
                if now != mirrored or is_last:
                    self.update()
                    if failures:
                        log.info("The mirror %s is up to date again.", self.url)
                    mirrored, failures = now, 0
                if is_last:
                    self.is_current = True
                    return
            except Superseded as error:
                self.run.give_up(error)
                return
            except (OstroError, OSError, ValueError) as error:
                self.failure = error
                failures += 1
                if failures == 1:
                    log.warning("The mirror is behind, and is being retried. Training goes on. %s", error)
                    with suppress(OSError, Superseded):
                        self.run.record_event("mirror failure", self.run.last_step(), error=str(error))
            if is_last:
                time.sleep(RETRY_WAITS[min(last_tries, len(RETRY_WAITS) - 1)] * (last_tries + 1 < MAX_TRIES))
                last_tries += 1
            else:
                self.ending.wait(RETRY_WAITS[min(failures, len(RETRY_WAITS)) - 1] if failures else POLL_SECONDS)

    def update(self) -> None:
        """Bring the store up to the folder. What it holds is read again after a failure, and at the end."""
        if not self.run.checkpoints.all():
            return
        found, self._found = (not self.ending.is_set() and self._found) or self._claim(), None
        shutil.rmtree(self.staged.path, ignore_errors=True)
        try:
            self._update(found)
        finally:
            shutil.rmtree(self.staged.path, ignore_errors=True)
        self._found = found

    def _claim(self) -> Contents:
        self._store = store = Store(self.url)
        found = Contents(store)
        self._sent = {name: version for name, version in self._sent.items() if found.identity and isinstance(name, str)}
        if _identity(self.run) is None:
            write_text(self.run.path / IDENTITY, uuid.uuid4().hex)
        if found.identity != _identity(self.run) and (found.identity or found.foreign_file()):
            raise Superseded(f"{store.url} holds another run or other files. Set another checkpoint.mirror.")
        if self._number and found.writers <= self._number:
            self._number = found.writers or self._take(1)  # the store has been emptied
        elif self._number or found.news_for(self.run):
            raise self._taken_over()
        else:
            self._number = self._take(found.writers + 1)
        if found.identity is None:
            self._writable().upload(self.run.path / IDENTITY, IDENTITY)
        return found

    def _take(self, number: int) -> int:
        assert self._store is not None
        if not self._store.create(f"{WRITERS}/{number:08}"):
            raise self._taken_over()
        return number

    def _taken_over(self) -> Superseded:
        return Superseded(
            f"{self.url} has been written from another copy of {self.run.path}, so this launch ends. If that one has "
            "stopped, the same command goes on from the further of the two."
        )

    def _writable(self) -> Store:
        """Return the store for one change, if this is still its one writer."""
        assert self._store is not None
        if self.abandoned:
            raise StoreError("The launch has ended.")
        self.run.check_writer()
        if self._store.read(f"{WRITERS}/{self._number + 1:08}") is not None:
            raise self._taken_over()
        return self._store

    def _update(self, found: Contents) -> None:
        if found.store.read(IDENTITY) is None:
            raise StoreError(f"{self.url} has been emptied.")
        versions = {each.step: _version(each.path / MANIFEST) for each in self.run.checkpoints.all()}
        changed = [step for step in versions if versions[step] != self._sent.get(step)]
        held = {step: checkpoint for step in changed if (checkpoint := self._hold(step))}
        records = self._copy_records()  # afterwards, so that they reach as far
        if not self._clear_the_way(found, held):
            return
        for name, version in records.items():
            self._writable().upload(self.staged.path / name, name)
            self._sent[name] = version
        found.events = list(self.staged.events.undamaged())
        for step, checkpoint in sorted(held.items(), reverse=True):
            if not is_off(self.staged, checkpoint.manifest) and self._upload(found, checkpoint):
                self._sent[step] = versions[step]
        newest = max(versions)
        if newest not in found.manifests and self.ending.is_set():
            raise StoreError(f"The checkpoint of step {newest} is damaged, and was not uploaded.")
        keeps = retention.recent(sorted(found.manifests), self.run.recipe)  # which the folder may have lost
        keeps |= {self.run.metadata.origin["step"], *versions}
        for step in sorted(found.files.keys() - keeps):
            if step not in found.manifests or not retention.is_permanent(self.run, step):
                self._remove(found, step, aside=False)

    def _clear_the_way(self, found: Contents, held: dict[int, Checkpoint]) -> bool:
        """Remove the checkpoints that the records to come do not bear out. Return False if the store is ahead."""
        standing, last = set(found.standing(self.staged)), self.staged.last_step()
        if max(standing, default=0) > last:
            return False  # as after a damaged checkpoint, until the folder has caught up
        was_corrupted = any(event["event"] == "recompute" for event in self.staged.events.undamaged())
        first_new = min(held, default=last)
        in_doubt = [step for step in found.manifests if step >= first_new or step not in standing]
        for step in sorted(in_doubt, reverse=True):
            manifest = found.manifests[step]
            is_replaced = step in held and any(held[step].manifest[key] != manifest[key] for key in _SAME_STATE)
            if is_replaced or is_off(self.staged, manifest) or (was_corrupted and step not in standing):
                may_be_needed = step in standing or was_corrupted or retention.is_permanent(self.run, step)
                self._remove(found, step, aside=may_be_needed)
        return True

    def _hold(self, step: int) -> Checkpoint | None:
        """Link a checkpoint's files, so that they outlast its pruning. Return None if it is gone or damaged."""
        source, held = self.run.checkpoints.at(step), self.staged.checkpoints.at(step)
        try:
            held.path.mkdir(parents=True)
            shutil.copyfile(source.path / MANIFEST, held.path / MANIFEST)
            for name in held.manifest["files"]:
                _link(source.path / name, held.path / name)
        except (FileNotFoundError, Damaged):
            return None
        return held

    def _copy_records(self) -> dict[str, tuple[int, int]]:
        """Stage copies of the records, since journals grow during an upload. Return the changed ones' versions.

        The events are copied first and uploaded late: one that gives steps up then comes with metrics that lack them.
        """
        names = self.run.record_files()
        versions = {name: _version(self.run.path / name) for name in names}
        changed = [name for name in names if versions[name] != self._sent.get(name)]
        for name in dict.fromkeys(["events.jsonl", "metrics.jsonl", record.NAME, record.BACKUP, *changed]):
            (self.staged.path / name).parent.mkdir(parents=True, exist_ok=True)
            if name in names:
                shutil.copyfile(self.run.path / name, self.staged.path / name)
        return {name: versions[name] for name in changed}

    def _upload(self, found: Contents, checkpoint: Checkpoint) -> bool:
        """Upload a checkpoint, and return whether the store now has it. Its earlier copy stays intact until then."""
        step, manifest = checkpoint.step, checkpoint.manifest
        earlier = found.manifests.get(step, {"files": {}})
        is_saved_anew = step in self._sent  # which may be since the store's copy was damaged too
        has_other_ranks = any(earlier["files"].get(name, entry) != entry for name, entry in manifest["files"].items())
        if has_other_ranks and not is_saved_anew and earlier["weights_only"] <= manifest["weights_only"]:
            return True
        sound = set() if has_other_ranks or (is_saved_anew and manifest == earlier) else earlier["files"].keys()
        lacking = sorted(manifest["files"].keys() - (sound & found.files.get(step, set())))
        if lacking and checkpoint.damage():  # which must not take the place of a sound copy
            return False
        if has_other_ranks:
            self._remove(found, step, aside=True)
        there = found.files.get(step, set())
        if lacking or manifest != earlier:
            for name in [*lacking, MANIFEST]:
                self._writable().upload(checkpoint.path / name, f"{name_of(step)}/{name}")
        for name in there - {*manifest["files"], MANIFEST}:
            self._writable().delete(f"{name_of(step)}/{name}")
        found.files[step], found.manifests[step] = {*manifest["files"], MANIFEST}, manifest
        return True

    def _remove(self, found: Contents, step: int, aside: bool) -> None:
        manifest = found.manifests.pop(step, {})
        for name in sorted(found.files.pop(step), key=lambda name: name != MANIFEST):
            if aside:
                place = f"set-aside/{manifest['fingerprint']}/{name_of(step)}/{name}"
                self._writable().move(f"{name_of(step)}/{name}", place)
            else:
                self._writable().delete(f"{name_of(step)}/{name}")
        found.store.delete_if_empty(name_of(step))
        self._sent.pop(step, None)


def _write_events(run: RunFolder, events: list[Record]) -> None:
    with replacing(run.events.path) as scratch:
        Journal(scratch).append(*events)


def _version(path: Path) -> tuple[int, int]:
    with suppress(FileNotFoundError):
        found = path.stat()
        return found.st_size, found.st_mtime_ns
    return 0, 0


def _identity(run: RunFolder) -> bytes | None:
    return (run.path / IDENTITY).read_bytes() if (run.path / IDENTITY).exists() else None


def _parents_identities(recipe: Recipe) -> list[bytes | None]:
    """Return the possible mirror ids of a fork's parent: `fork.from` is a run or one of its checkpoints."""
    if not recipe.fork:
        return []
    parent = Path(recipe.fork.parent)
    return [_identity(RunFolder(folder)) for folder in (parent, parent.parent.parent)]


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except FileNotFoundError:
        raise
    except OSError:  # a file system without hard links
        target.symlink_to(source.absolute())
