"""The run folder: its recipe, its metadata, its journals, its lock and its logs."""

import errno
import fcntl
import json
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from ostro.config.data import DataSection
from ostro.config.recipe import Plugin, R, Recipe, ResolvedRecipe
from ostro.config.timeline import Timeline, Totals
from ostro.config.yaml_text import dump_yaml, read_yaml
from ostro.data.batches import TrainingBatches
from ostro.data.corpus import Corpus
from ostro.data.fork_order import Order
from ostro.data.record import reopen_corpus
from ostro.data.tokenizer import Tokenizer, load_tokenizer
from ostro.errors import InputError
from ostro.files import file_digest, write_text
from ostro.model.cost import sequence_cost
from ostro.progress import if_slow, printable, warnings_as_logs
from ostro.runs import record
from ostro.runs.checkpoint import Checkpoints
from ostro.runs.journal import Journal
from ostro.runs.migrate import format_1_digest, with_kernels
from ostro.runs.record import RunRecord
from ostro.urls import redacted

LOCK = ".lock"
LEASE = ".lease"
LEASE_SECONDS = 120.0  # longer than a network file system may take to show a change
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
log = logging.getLogger("ostro")

STATUSES = ("start", "stop", "finish", "failure")  # the events that begin and end a launch
JOURNALS = ("metrics.jsonl", "evals.jsonl", "probes.jsonl", "samples.jsonl", "abandoned.jsonl", "events.jsonl")
RECORDS = (*JOURNALS, "recipe.yaml", record.BACKUP, record.NAME)  # in the order in which they are copied
FOLDERS = ("tokenizer", "plugins")
WRITER = ".writer"  # names the launch that may write, or else says why none may


class Superseded(InputError):
    """This launch is no longer the one writer of its folder or of its mirror."""


class RunFolder:
    def __init__(self, path: str | Path, writer: str | None = None) -> None:
        """Open a run folder. Given the `writer` that has `claimed` it, write nothing once that claim is lost."""
        self.path = Path(path).expanduser()
        self.writer = writer
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.events = Journal(self.path / "events.jsonl", ["event"], self.check_writer)
        self.metrics = Journal(self.path / "metrics.jsonl", ["loss"], self.check_writer)
        self.evals = Journal(self.path / "evals.jsonl", ["task", "name"], self.check_writer)
        self.probes = Journal(self.path / "probes.jsonl", ["phase"], self.check_writer)
        self.samples = Journal(self.path / "samples.jsonl", ["groups"], self.check_writer)
        self.abandoned = Journal(self.path / "abandoned.jsonl", ["attempt", "loss"], self.check_writer)

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        run = cls(path)
        if not run.exists():
            raise InputError(f"{path} is not a run folder: it has no run.json and recipe.yaml.")
        return run

    def exists(self) -> bool:
        """Tell whether this is a run folder, even one that has lost a file, so that the loss can be named."""
        found = [(self.path / name).is_file() for name in (record.NAME, "recipe.yaml")]
        return all(found) or (self.path / record.BACKUP).is_file() or (any(found) and bool(self.checkpoints.all()))

    def has_begun(self) -> bool:
        return self.exists() and (bool(self.checkpoints.all()) or self.metrics.path.exists())

    def record_files(self) -> list[str]:
        """List all that a copy of the run needs beside its checkpoints."""
        files = [path for folder in FOLDERS for path in sorted((self.path / folder).rglob("[!.]*"))]
        files += [self.path / name for name in RECORDS]
        return [path.relative_to(self.path).as_posix() for path in files if path.is_file()]

    def refuse_other_files(self, has_plugins: bool = True) -> None:
        """Before a run is made here, make sure that it will write over nothing."""
        names = [*RECORDS, "checkpoints", "report.html", *FOLDERS[: 2 if has_plugins else 1]]
        if not self.exists() and (found := [name for name in names if (self.path / name).exists()]):
            raise InputError(f"{self.path} is no run of Ostro's, but has a {found[0]}. Choose another run_dir.")

    @property
    def step_journals(self) -> tuple[Journal, ...]:
        """The journals that hold each step once, and are cut back with the run."""
        return self.metrics, self.evals, self.probes, self.samples

    @cached_property
    def _record(self) -> dict[str, Any]:
        return record.read(self.path)

    @cached_property
    def metadata(self) -> RunRecord:
        return RunRecord(**{key: value for key, value in self._record.items() if key != "recipe"})

    @cached_property
    def recipe(self) -> ResolvedRecipe:
        """The resolved recipe from run.json. recipe.yaml is a copy for people, and is only a fallback."""
        try:
            if "recipe" in self._record:
                return with_kernels(ResolvedRecipe.model_validate(self._record["recipe"]), self._record["format"])
        except record.Unreadable as error:
            log.warning("%s", error)
        except ValueError as error:
            raise InputError(f"{self.path} has a recipe that this Ostro cannot read. Upgrade Ostro. {error}") from None
        return self._recipe_file(ResolvedRecipe)

    def edited_recipe(self) -> Recipe | None:
        """Return the recipe in recipe.yaml, if it differs from that in run.json."""
        file = self.path / "recipe.yaml"
        if not file.exists() or file.read_bytes() == _recipe_text(self.recipe).encode():  # parsing is slow
            return None
        found = self._recipe_file(Recipe)
        return None if found.plain() == self.recipe.plain() else found

    def _recipe_file(self, kind: type[R]) -> R:
        try:
            recipe = kind.model_validate(read_yaml(self.path / "recipe.yaml", self.path / record.NAME)[0])
        except ValueError as error:
            raise InputError(f"{self.path / 'recipe.yaml'} has been edited and is not valid: {error}") from None
        with suppress(record.Unreadable):
            return with_kernels(recipe, self._record["format"])
        return with_kernels(recipe, record.FORMAT)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        folder = self.path / "tokenizer"
        try:
            metadata = self.metadata
        except record.Unreadable:  # which has been said, and the weights are to stay usable
            return load_tokenizer(folder)
        if (then := metadata.tokenizer_files) is not None:
            now = self.tokenizer_files()
            if changed := sorted(name for name in then | now if then.get(name) != now.get(name)):
                raise _edited_tokenizer(folder / changed[0])
        tokenizer = load_tokenizer(folder)
        if then is None and metadata.tokenizer not in (format_1_digest(tokenizer, folder), tokenizer.digest):
            raise _edited_tokenizer(folder)
        return tokenizer

    def tokenizer_files(self) -> dict[str, str]:
        """Hash each of the tokenizer's files, as they now are."""
        folder = self.path / "tokenizer"
        files = [path for path in sorted(folder.rglob("[!.]*")) if path.is_file()]
        return {path.relative_to(folder).as_posix(): file_digest(path) for path in files}

    @property
    def plugins(self) -> list[Plugin]:
        """The recipe's plug-ins, pointed at the run's own copies."""
        return [each.model_copy(update={"copies": str(self.path / "plugins")}) for each in self.recipe.plugins]

    @property
    def order(self) -> Order | None:
        """A fork's data order."""
        return Order.model_validate(self.metadata.order) if self.metadata.order else None

    @property
    def timeline(self) -> Timeline:
        cost = sequence_cost(self.recipe.model, self.recipe.data.seq_len)
        return Timeline(self.recipe.train, cost, Totals(**self.metadata.origin))

    @property
    def window(self) -> int:
        """The length that the weights have been trained on. Imported ones are taken to know their whole context."""
        model = self.recipe.model
        if not model.start_from:
            return self.recipe.data.seq_len
        return min(model.context, max(self.recipe.data.seq_len, self.start_length or model.context))

    @property
    def start_length(self) -> int | None:
        """The length that the weights of `model.from` had been trained on, if they were a run's."""
        with suppress(record.Unreadable):  # the weights are to stay usable
            return self.metadata.start_length
        return None

    def batches(self) -> TrainingBatches:
        corpus = reopen_corpus(self.recipe.data, self.tokenizer, self.metadata, str(self.path), relist=False)
        offsets = self.metadata.draw_offsets
        return TrainingBatches(corpus, self.recipe.data, self.timeline, self.recipe.data_seed, offsets, self.order)

    def reopen_corpus(self, data: DataSection) -> Corpus:
        """Open the data that the run began with, wherever `data` says that it now lies."""
        return reopen_corpus(data, self.tokenizer, self.metadata, str(self.path))

    def write(self, recipe: ResolvedRecipe, metadata: RunRecord) -> None:
        """Store the recipe and the metadata. The backup marks the folder as a run's, and run.json commits them."""
        self.check_writer()
        stored = vars(metadata) | {"recipe": recipe.plain()}
        record.write(self.path / record.BACKUP, stored)
        write_text(self.path / "recipe.yaml", _recipe_text(recipe))
        record.write(self.path / record.NAME, stored)
        self.reload()

    def reload(self) -> None:
        for cached in ("_record", "metadata", "recipe", "tokenizer"):
            self.__dict__.pop(cached, None)

    def needs_mending(self) -> bool:
        """Tell whether `write` has anything to restore, or to bring up to today's format."""
        return not (record.is_whole(self.path) and (self.path / "recipe.yaml").exists()) or bool(self.edited_recipe())

    def record_event(self, event: str, step: int, **details: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self.events.append({"event": event, "step": step, "time": now, **details})

    def status(self) -> str | None:
        """Return the kind of the run's last `STATUSES` event."""
        kinds = [event["event"] for event in self.events if event["event"] in STATUSES]
        return kinds[-1] if kinds else None

    def last_status_event(self) -> dict[str, Any] | None:
        return next((event for event in reversed(list(self.events.undamaged())) if event["event"] in STATUSES), None)

    def last_step(self) -> int:
        """Return the last step in the metrics, or the one that the run begins from."""
        if lines := self.metrics.tail(1):
            return lines[0]["step"]
        return self.metadata.origin["step"] if self.exists() else 0

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder as its one writer, and keep a log in it."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        try:
            (self.path / "logs").mkdir(parents=True, exist_ok=True)
            held = acquire(self.path)
            self.writer = uuid.uuid4().hex
            write_text(self.path / WRITER, self.writer, durable=False)
        except Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Stop it, or choose another run_dir."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write the run folder {self.path}: {error.strerror}. Set run_dir.") from None
        log_file = self.path / "logs" / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z.log"
        try:
            with logging_to(log_file):
                yield
        finally:
            with suppress(Superseded, OSError):
                self.check_writer()
                (self.path / WRITER).unlink()
            self.writer = None
            held.release()
            if made and not self.exists():  # a mistake found before the run began leaves nothing behind
                with suppress(OSError):
                    log_file.unlink(missing_ok=True)
                    log_file.parent.rmdir()  # which fails, and so spares the lock, if another launch has begun
                    (self.path / LOCK).unlink(missing_ok=True)
                    for folder in made:
                        folder.rmdir()

    def check_writer(self) -> None:
        """Raise `Superseded` if this launch is no longer the folder's writer.

        A lock is not enough: it goes with a folder that is deleted, and a lease lapses while its holder sleeps.
        """
        if self.writer is None:
            return
        try:
            found = (self.path / WRITER).read_text()
        except (FileNotFoundError, NotADirectoryError):
            found = ""
        if found != self.writer:
            lost = f"{self.path} has been deleted, moved or taken by another launch, so this one writes no more."
            raise Superseded(found.removeprefix(f"{self.writer} ") if found.startswith(self.writer) else lost)

    def give_up(self, reason: Superseded) -> None:
        """Have every process of this launch stop before its next write."""
        with suppress(Superseded):
            self.check_writer()
            write_text(self.path / WRITER, f"{self.writer} {reason}", durable=False)


def describe_link(link: dict[str, Any]) -> str:
    """Describe one entry of a fork's lineage."""
    return f"{link['run']} at step {link['step']:,}, with {'; '.join(link['changes']) or 'no change'}"


def acquire(folder: Path) -> BaseFileLock:
    """Lock a folder, or raise `filelock.Timeout` if another process has it.

    A dead process's flock lapses at once. Where the file system has none, the lock is a lease that its holder keeps
    renewing, and a job that was killed on another machine is waited out.
    """
    lock: BaseFileLock = FileLock(folder / LOCK, fallback_to_soft=False)
    try:
        lock.acquire(timeout=1)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        # A lapse alone does no harm. A job that takes the folder meanwhile stops this one, in `check_writer`.
        lock = SoftFileLease(folder / LEASE, lease_duration=LEASE_SECONDS, on_compromise=lambda _: None)
        with if_slow(f"{folder} is locked. Waiting {LEASE_SECONDS:g} s to see whether that job is still alive."):
            lock.acquire(timeout=1.5 * LEASE_SECONDS)
    return lock


def is_held(folder: Path) -> bool:
    """Tell whether a process holds a folder's lock. Writes nothing, and at most delays a launch for a moment."""
    try:
        with (folder / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        lease = folder / LEASE
        return lease.exists() and time.time() - lease.stat().st_mtime < LEASE_SECONDS
    return False


class _LogFile(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return printable(redacted(super().format(record)))

    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a failed write. A full disk is reported by the writes that matter."""


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Copy the log of one launch into a file."""
    handler = _LogFile(path, encoding="utf-8", errors="backslashreplace")
    ours = logging.getLogger("ostro")
    formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler.setFormatter(formatter)
    handler.setLevel(logging.INFO)
    level = ours.level
    ours.setLevel(min(ours.getEffectiveLevel(), logging.INFO))
    logging.getLogger().addHandler(handler)
    try:
        with warnings_as_logs():
            yield
    except Exception as error:
        handler.handle(logging.makeLogRecord({"levelname": "ERROR", "msg": f"{type(error).__name__}: {error}"}))
        raise
    finally:
        logging.getLogger().removeHandler(handler)
        ours.setLevel(level)
        with suppress(OSError):
            handler.close()


def _recipe_text(recipe: ResolvedRecipe) -> str:
    header = "# The resolved recipe. Training from it, into another run_dir, repeats this run.\n"
    values = recipe.plain()
    for sources in (values["data"]["train"], values["data"]["validation"]):
        sources[:] = [{key: value for key, value in source.items() if value is not None} for source in sources]
    return header + _json_as_yaml(json.dumps(values))


@lru_cache(maxsize=8)  # a launch needs the same text several times
def _json_as_yaml(text: str) -> str:
    return dump_yaml(json.loads(text))


def _edited_tokenizer(path: Path) -> InputError:
    return InputError(
        f"{path} is not as the run left it: it has been edited, damaged, added or removed. Restore it from a copy, "
        "or from another run with the same tokenizer."
    )
