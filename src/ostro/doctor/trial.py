"""What the doctor trains, and where: a built-in model or the start of a recipe, in a scratch folder."""

import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ostro.config.plugin_uses import TRAINING_KINDS, plugin_uses
from ostro.config.recipe import Recipe
from ostro.errors import InputError
from ostro.files import to_json
from ostro.setup.ranks import min_ranks

STEPS = 6


@dataclass(frozen=True)
class Trial:
    """All that the ranks need to know, as JSON values."""

    folder: str
    recipe: dict[str, Any]  # resolved
    first_step: int  # 0, or where a fork starts
    last_step: int
    ranks: int

    @property
    def other_ranks(self) -> int:
        """One fewer needs hardly more memory, and divides both the rows and the micro-batches anew."""
        step = min_ranks(Recipe.model_validate(self.recipe))
        return self.ranks - step or 2 * step

    @property
    def resume_step(self) -> int:
        return (self.first_step + self.last_step) // 2

    def run_dir(self, name: str) -> Path:
        return Path(self.folder, name)


def builtin_recipe(ranks: int, shared: bool) -> dict[str, Any]:
    """A small GPT-2 with dropout, and micro-batches for every rank. Its text comes from `write_corpus`."""
    return {
        "run_dir": str(Path("runs" if shared else tempfile.gettempdir(), "doctor")),
        "tokenizer": {"train": {"vocab_size": 512}},
        "model": {"layers": 2, "width": 128, "heads": 2, "dropout": 0.1, "attention_dropout": 0},
        "data": {"seq_len": 128},
        "train": {"steps": 100, "batch_size": 2 * max(8, 2 * ranks), "micro_batch_size": 2},
        "optim": {"lr": 1e-3},
    }


def write_corpus(folder: Path) -> Path:
    """Documents of made-up words, the same every time, so that the token cache gains one small entry in all."""
    draw = random.Random(0)
    words = ["".join(draw.choices("aeioubdgklmnprst", k=draw.randint(2, 8))) for _ in range(500)]
    texts = (" ".join(draw.choices(words, k=draw.randint(20, 200))) for _ in range(500))
    path = folder / "text.jsonl"
    path.write_text("".join(to_json({"text": text}) + "\n" for text in texts))
    return path


def for_trial(recipe: Recipe, run_dir: Path) -> Recipe:
    """The recipe without what is slow or is seen from outside. None of this reaches the weights."""
    values = {
        "run_dir": str(run_dir),
        "trackers": {"tensorboard": False, "wandb": None, "report": False, "custom": []},
        "callbacks": recipe.callbacks if any(use.kind in TRAINING_KINDS for use in plugin_uses(recipe)) else [],
        "eval": {"every": 0, "max_tokens": 4096, "tasks": [], "sample_tokens": 0},  # the last step is always validated
        "checkpoint.every": 0,
        "checkpoint.every_minutes": None,
        "checkpoint.mirror": None,
        "guard.crosscheck_every": 0,  # the trials compare the bits themselves, and say more of why they differ
        "checkpoint.permanent": 0,
        "checkpoint.permanent_weights_only": False,
        "probes.every": STEPS // 3 if recipe.probes.every else 0,  # soon, so that they too are tried
        "probes.validation_every": 0,
        "runtime.time_limit_minutes": None,
    }
    return recipe.with_values(values)


@contextmanager
def scratch_beside(run_dir: Path) -> Iterator[Path]:
    """On the file system that the run would use, which has room for its checkpoints and which all machines share."""
    parent = next((folder for folder in run_dir.resolve().parents if folder.exists()), run_dir)
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".ostro-doctor-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise InputError(
            f"Cannot make a scratch folder in {parent}: {error.strerror}. Set run_dir to a place that you can write."
        ) from None
    with scratch as folder:
        yield Path(folder)
