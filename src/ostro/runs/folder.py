"""The run folder: its recipe, its facts, its journals, its lock and its logs."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ostro.config.data import DataSection
from ostro.config.recipe import Recipe
from ostro.config.timeline import Ledger, Timeline
from ostro.config.yaml_text import dump_yaml, read_yaml
from ostro.data.batches import TrainingBatches
from ostro.data.corpus import Corpus
from ostro.data.home import Reporter
from ostro.data.record import reopen_corpus
from ostro.data.tokenizer import Tokenizer, load_tokenizer
from ostro.errors import InputError
from ostro.files import check_format, read_json, write_json, write_text
from ostro.model.cost import sequence_cost
from ostro.progress import warnings_as_logs
from ostro.runs.checkpoint import Checkpoints
from ostro.runs.journal import Journal

FORMAT = 1
STANDINGS = ("start", "stop", "finish", "failure")  # the events that begin and end a launch


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.events = Journal(self.path / "events.jsonl")
        self.metrics = Journal(self.path / "metrics.jsonl")
        self.evals = Journal(self.path / "evals.jsonl")
        self.probes = Journal(self.path / "probes.jsonl")
        self.abandoned = Journal(self.path / "abandoned.jsonl")

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        run = cls(path)
        if not run.exists():
            raise InputError(f"{path} is not a run folder: it has no run.json and recipe.yaml.")
        return run

    def exists(self) -> bool:
        return (self.path / "run.json").is_file() and (self.path / "recipe.yaml").is_file()

    def has_begun(self) -> bool:
        return self.exists() and (bool(self.checkpoints.all()) or self.metrics.path.exists())

    @property
    def step_journals(self) -> tuple[Journal, ...]:
        """Those that hold each step once, and are cut back with the run."""
        return self.metrics, self.evals, self.probes

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What the recipe does not say: the data's identity, the ledger's origin and the lineage."""
        facts = read_json(self.path / "run.json")
        check_format(facts, FORMAT, self.path / "run.json")
        return facts

    @cached_property
    def recipe(self) -> Recipe:
        try:
            return Recipe.model_validate(read_yaml(self.path / "recipe.yaml")[0])
        except ValueError as error:
            check_format(self.facts, FORMAT, self.path)
            raise InputError(f"{self.path / 'recipe.yaml'} has been edited and is not valid: {error}") from None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.path / "tokenizer")

    @property
    def timeline(self) -> Timeline:
        cost = sequence_cost(self.recipe.model, self.recipe.data.seq_len)
        return Timeline(self.recipe.train, cost, Ledger(**self.facts["origin"]))

    @property
    def window(self) -> int:
        """The length that the weights have been trained on. Imported ones are taken to know their whole context."""
        return self.recipe.model.context if self.recipe.model.start_from else self.recipe.data.seq_len

    def batches(self, reporter: Reporter | None = None) -> TrainingBatches:
        corpus = reopen_corpus(self.recipe.data, self.tokenizer, self.facts, str(self.path), reporter, relist=False)
        return TrainingBatches(corpus, self.recipe.data, self.timeline, self.recipe.seed, self.facts["draw_offsets"])

    def reopen_corpus(self, data: DataSection, reporter: Reporter | None = None) -> Corpus:
        """The data that the run began with, wherever `data` says that it now lies."""
        return reopen_corpus(data, self.tokenizer, self.facts, str(self.path), reporter)

    def write(self, recipe: Recipe, facts: dict[str, Any]) -> None:
        write_json(self.path / "run.json", facts | {"format": FORMAT})
        header = "# The resolved recipe. Training from it, into another run_dir, repeats this run.\n"
        write_text(self.path / "recipe.yaml", header + dump_yaml(recipe.plain()))
        for cached in ("facts", "recipe"):
            self.__dict__.pop(cached, None)

    def record_event(self, event: str, step: int, **details: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self.events.append({"event": event, "step": step, "time": now, **details})

    def standing(self) -> str | None:
        """The last of its `STANDINGS` events."""
        kinds = [event["event"] for event in self.events if event["event"] in STANDINGS]
        return kinds[-1] if kinds else None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the one trainer of this folder, and keep a log in it. A dead process's lock lapses at once."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = FileLock(self.path / ".lock")
        try:
            (self.path / "logs").mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=1)
        except Timeout:
            raise InputError(
                f"Another process is training in {self.path}. Stop it, or choose another run_dir."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write the run folder {self.path}: {error.strerror}. Set run_dir.") from None
        log = self.path / "logs" / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z.log"
        try:
            with _logging_to(log):
                yield
        finally:
            lock.release()
            if made and not self.exists():  # a mistake found before the run began leaves nothing behind
                _remove_quietly(log, log.parent, self.path / ".lock", *made)


def _remove_quietly(*paths: Path) -> None:
    for path in paths:
        try:
            path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)
        except OSError:
            return


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the writes that matter."""


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    handler, ours = _LogFile(path, encoding="utf-8", errors="backslashreplace"), logging.getLogger("ostro")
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
