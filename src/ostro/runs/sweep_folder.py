"""A sweep's folder: a run folder for each point of the grid, the grid itself, and why launches have failed."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ostro.errors import InputError
from ostro.files import read_json, write_json, write_text
from ostro.runs.folder import RunFolder

Settings = dict[str, str]  # the swept keys, with their values as they were typed
RECIPE = "recipe"  # the key of a sweep over recipes
SEEDS = ("seed", "data.seed")  # runs that differ only in these repeat one experiment
# What a sweep writes beside its runs and its table.
_OWN = ("sweep.json", "sweep.sbatch", "failures", "logs", "plugins-*", "tokenizer-*", "*.html")


class _Grid(BaseModel):
    runs: dict[str, Settings]


class SweepFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.failures = self.path / "failures"
        self.table = self.path / "sweep.csv"
        self._record = self.path / "sweep.json"

    def exists(self) -> bool:
        return self._record.is_file() or (self.table.is_file() and bool(self._named_runs()))

    def _named_runs(self) -> dict[str, Settings]:
        """Read the grid off the runs' names, where it has no record."""
        names = sorted(file.parent.name for file in self.path.glob("*=*/run.json"))
        return {name: dict(re.findall(r"([\w.]+)=(.*?)(?:,(?=[\w.]+=)|$)", name)) for name in names}

    def grid(self) -> dict[str, Settings]:
        """Return the latest grid: each run folder's name, with its settings."""
        try:
            runs = _Grid.model_validate(read_json(self._record)).runs if self._record.exists() else self._named_runs()
        except (InputError, ValidationError):
            runs = {}
        if len({tuple(each) for each in runs.values()}) != 1 or any(Path(name).name != name for name in runs):
            raise InputError(f"{self._record} is damaged. The sweep's own command writes it again.")
        return runs

    def write_grid(self, runs: dict[str, Settings]) -> None:
        is_ours = self.failures.is_dir() or self._named_runs()
        if found := [file.name for file in (self._record, self.table) if file.exists() and not is_ours]:
            raise InputError(f"{self.path} is no sweep of Ostro's, but has a {found[0]}. Set another run_dir.")
        try:
            self.failures.mkdir(parents=True, exist_ok=True)
            write_json(self._record, {"runs": runs})
        except OSError as error:
            raise InputError(f"Cannot write the sweep's folder {self.path}: {error.strerror}. Set run_dir.") from None

    def is_bookkeeping(self, path: Path, listed: Collection[Path]) -> bool:
        """Tell whether an entry of this folder is no run. If all are `listed`, the table only repeats the runs."""
        if path == self.table:
            return self._record in listed
        return self.exists() and any(map(path.match, _OWN)) and not RunFolder(path).exists()

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / name)

    def note_failure(self, name: str, reason: str) -> None:
        """Record why a launch failed. A refused one leaves the run as it was, maybe finished under another recipe."""
        write_text(self.failures / name, reason.encode(errors="backslashreplace").decode())

    def forget_failure(self, name: str) -> None:
        (self.failures / name).unlink(missing_ok=True)

    def failure(self, name: str) -> str | None:
        """Say why a run's last launch failed, unless the run has been trained since."""
        note = self.failures / name
        events = self.run(name).events.path
        if not note.is_file() or (events.exists() and events.stat().st_mtime_ns > note.stat().st_mtime_ns):
            return None
        return note.read_text(errors="replace") or f"Its job was refused. The reason is in {self.path / 'logs'}."
