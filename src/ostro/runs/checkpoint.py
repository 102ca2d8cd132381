"""Reading checkpoints: safetensors files of rows, and a manifest that hashes them and itself."""

import logging
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ostro.config.timeline import Totals
from ostro.errors import InputError, OstroError, RunError
from ostro.files import check_format, digest, file_digest, read_json, write_json
from ostro.progress import activity

if TYPE_CHECKING:
    from torch import Tensor

    from ostro.runtime.world import World

log = logging.getLogger("ostro")
FORMAT = 2  # format 1 has no buffers, no state of a plug-in's optimizer and none of callbacks
MANIFEST = "manifest.json"
WEIGHTS, EMA = "weights", "ema"  # the other slots are the optimizer's
OWN_FILE = re.compile(r"[a-z_]+-\d{5}\.safetensors")


class Damaged(OstroError):
    """A checkpoint that is not as it was written."""


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    """Write a checkpoint's manifest, in today's format."""
    body = {key: value for key, value in manifest.items() if key != "sha256"} | {"format": FORMAT}
    write_sealed(folder / MANIFEST, body)


def write_sealed(path: Path, body: dict[str, Any]) -> None:
    """Write a JSON object with its own hash under `sha256`."""
    write_json(path, body | {"sha256": digest(body)})


def is_sealed(manifest: dict[str, Any]) -> bool:
    """Tell whether a JSON object matches its own `sha256`."""
    return manifest.get("sha256") == digest({key: value for key, value in manifest.items() if key != "sha256"})


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    @cached_property
    def manifest(self) -> dict[str, Any]:
        path = self.path / MANIFEST
        try:
            manifest = read_json(path)
        except InputError:
            raise Damaged(f"{path} is missing or unreadable") from None
        if not is_sealed(manifest):
            raise Damaged(f"{path} does not match its hash")
        if manifest.get("format") != 1:
            check_format(manifest, FORMAT, path)
        if manifest["ledger"]["step"] != self.step or not all(map(OWN_FILE.fullmatch, manifest["files"])):
            raise Damaged(f"{path} does not belong in this folder")
        return manifest

    @property
    def ledger(self) -> Totals:
        return Totals(**self.manifest["ledger"])

    @property
    def weights_only(self) -> bool:
        return bool(self.manifest["weights_only"])

    def has(self, slot: str) -> bool:
        return any(entry["slot"] == slot for entry in self.manifest["files"].values())

    def damage(self, world: "World | None" = None, slot: str | None = None) -> str | None:
        """Say what is wrong with the checkpoint or with one slot of it, if anything. Ranks share the hashing."""
        rank, size = (world.rank, world.size) if world else (0, 1)
        try:
            names = [name for name, entry in self.manifest["files"].items() if slot in (None, entry["slot"])]
            found = next(filter(None, map(self._damage_to, names[rank::size])), None)
        except Damaged as error:
            found = str(error)
        return next(filter(None, world.gather(found)), None) if world else found

    def _damage_to(self, name: str) -> str | None:
        activity.mark()
        try:
            intact = file_digest(self.path / name) == self.manifest["files"][name]["sha256"]
        except FileNotFoundError:
            return f"{self.path / name} is missing"
        except OSError as error:  # which may pass, and must not cost a good checkpoint
            raise RunError(f"Cannot read {self.path / name}: {error.strerror}. Try again, or remove it.") from None
        return None if intact else f"{self.path / name} does not match its hash"

    def source(self, slot: str = WEIGHTS) -> Callable[[str, range], "Tensor"]:
        """Return a reader of any rows of a parameter, however the ranks that saved it had sharded them."""
        import torch
        from safetensors import safe_open

        files = {name: entry["rows"] for name, entry in self.manifest["files"].items() if entry["slot"] == slot}

        def read(parameter: str, rows: range) -> "Tensor":
            activity.mark()
            found = {}
            for name, held in files.items():
                first, last = held.get(parameter, (0, 0))
                if (start := max(first, rows.start)) < (stop := min(last, rows.stop)):
                    with safe_open(self.path / name, "pt") as file:
                        found[start] = file.get_slice(parameter)[start - first : stop - first]
            if sum(map(len, found.values())) != len(rows):
                raise RunError(f"{self.path} does not hold the {slot} of {parameter}.")
            return torch.cat([found[start] for start in sorted(found)])

        return read

    def whole(self, slot: str, name: str) -> "Tensor":
        """Read an unsharded tensor, which one rank saved all of."""
        entries = [entry["rows"] for entry in self.manifest["files"].values() if entry["slot"] == slot]
        return self.source(slot)(name, range(max((rows[name][1] for rows in entries if name in rows), default=1)))


class Checkpoints:
    """A run's `checkpoints` folder."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / f"step-{step:08}")

    def all(self) -> list[Checkpoint]:
        """List the checkpoints, oldest first. A folder that holds only a user's files is no checkpoint."""
        folders = [path for path in self.path.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name)]
        ours = [path for path in folders if (path / MANIFEST).exists() or any(path.glob("weights-*.safetensors"))]
        return sorted(map(Checkpoint, ours), key=lambda checkpoint: checkpoint.step)

    def holds(self, folder: Path) -> bool:
        return folder.parent.resolve() == self.path.resolve() and folder.name in [c.path.name for c in self.all()]

    def exactly(self, step: int) -> Checkpoint:
        steps = [checkpoint.step for checkpoint in self.all()]
        if step not in steps:
            shown = ", ".join(map(str, sorted(sorted(steps, key=lambda other: abs(other - step))[:12])))
            raise InputError(f"{self.path.parent} has no checkpoint at step {step}. The nearest: {shown or 'none'}.")
        return self.at(step)

    def newest_intact(
        self,
        up_to: int | None = None,
        world: "World | None" = None,
        slot: str | None = None,
        on_damage: Callable[[Checkpoint, str], None] | None = None,
    ) -> Checkpoint | None:
        """Return the last checkpoint that can be resumed from, or that has the slot. Warn of damaged ones."""
        steps = [c.step for c in self.all() if up_to is None or c.step <= up_to]
        for step in reversed(world.broadcast_json(steps) if world else steps):
            checkpoint = self.at(step)
            if damage := checkpoint.damage(world, slot):
                log.warning("Passing over the damaged checkpoint of step %d: %s.", step, damage)
                if on_damage:
                    on_damage(checkpoint, damage)
            elif slot == WEIGHTS or not checkpoint.weights_only:
                return checkpoint
        return None
