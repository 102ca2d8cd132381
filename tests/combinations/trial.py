"""Holds one combination of features to the promise, as docs/promise.md states it."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

from ostro import api
from ostro.api import InputError
from ostro.tools.replay.replayer import replay_step
from tests.combinations.features import FEATURES
from tests.ranks import LaunchOptions, on_ranks, train_as_rank, train_on
from tests.support import RunFolder, bits, events

PARENT_STEPS, SHARED_STEPS = 2, 3
NEW_TOKENS = [f"<new {number}>" for number in range(30)]  # more than any model has spare rows
COMMON = {"train.steps": 5, "train.batch_size": 6, "optim.lr": 2e-3, "data.seq_len": 48}
COMMON |= {"eval.max_tokens": 96, "eval.sample_tokens": 2}
WATCHED = {"probes.every": 3, "eval.every": 3, "guard.crosscheck_every": 4}
ALONE = {"parallel.shard": "none", "parallel.offload": False, "parallel.activation_checkpointing": "none"}
ALONE |= {f"parallel.{key}": 1 for key in ("replicas", "tensor", "pipeline", "expert", "context")}
ROUNDING = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 3e-2, "fp8": 3e-2}
CHOICES = {choice: overrides for kind in FEATURES.values() for choice, overrides in kind.items()}


@dataclass
class Trial:
    recipe: dict
    choices: tuple
    folder: Path
    changes: dict  # to every run

    def has(self, *choices):
        return any(choice in self.choices for choice in choices)

    @property
    def ranks(self):
        return 4 if self.has("hybrid") else 2

    @property
    def is_bound_to_its_layout(self):
        return (
            self.has("native sum")
            or (self.has("hybrid") and self.has("ordered sum"))
            or (self.has("tensor", "pipeline", "context") and not self.has("portable"))
        )

    @cached_property
    def settings(self):
        merged = COMMON | {"plugins": []}
        for choice in map(CHOICES.get, self.choices):
            overrides = choice(self) if callable(choice) else choice
            merged |= overrides | {"plugins": merged["plugins"] + overrides.get("plugins", [])}
        merged["train.loss"] = merged.pop("train.loss", None)  # last, or a later objective would take its place
        return merged | self.changes

    def recipe_of(self, name):
        """With its overrides. It trains the parent, if there is one."""
        settings, parent = self.settings | {"run_dir": str(self.folder / name)}, self.folder / "parent"
        if name != "parent" and not self.has("fresh"):
            if not parent.exists():
                self.train("parent", changes=ALONE, stop_at=PARENT_STEPS)
            settings["data.seed"] = 5
            if self.has("from weights"):
                settings |= {"model.from": str(parent), "model.preset": None}
            else:
                settings["fork.from"] = str(parent)
            if self.has("fork with new tokens"):
                settings["tokenizer.add_tokens"] = [*settings.get("tokenizer.add_tokens", []), *NEW_TOKENS]
        if self.has("distill"):
            settings["train.objective"] = {"name": "distill", "teacher": self.teacher_for(settings)}
        return self.recipe | {"model": settings.pop("model", self.recipe["model"])}, settings

    def teacher_for(self, settings):
        tokens = settings.get("tokenizer.add_tokens", [])
        own = {"tokenizer.add_tokens": tokens, "model.context": 64, "train.steps": 1}
        return str(train_on(1, self.recipe, self.folder / f"teacher-{len(tokens)}", own).path)

    def train(self, name, ranks=1, changes=None, **options):
        recipe, settings = self.recipe_of(name)
        on_ranks(ranks, train_as_rank, recipe, settings | (changes or {}), LaunchOptions(**options))
        return RunFolder(self.folder / name)

    def check(self):
        run, alone = self.check_resume()
        assert bool(run.recipe.model.start_from or run.recipe.fork) != self.has("fresh")
        if self.has("rollback") and not self.has("dpo", "grpo"):  # whose guard waits for a number that is not finite
            assert events(run, "rollback")
        assert len({line["fingerprint"] for line in run.metrics}) > 1
        self.check_replay(run)
        self.check_use(run, alone)

    def check_resume(self):
        """A run that is watched, stopped and resumed elsewhere, against one that is not."""
        alone = self.train("alone", changes=ALONE | {"probes.every": 0})
        steps, peers = self.settings["train.steps"], []
        if self.has("shared steps"):
            longer = WATCHED | {"train.steps": 2 * steps}
            peers.append(str(self.train("peer", self.ranks, longer, stop_at=SHARED_STEPS).path))
        stopped = self.train("run", self.ranks, WATCHED, stop_at=steps - 1, peers=peers)
        assert [event["step"] for event in events(stopped, "shared")] == [SHARED_STEPS] * len(peers)
        if self.is_bound_to_its_layout:
            run, unbroken = self.train("run", self.ranks, WATCHED), self.train("unbroken", self.ranks)
            tolerance = next(ROUNDING[choice] for choice in self.choices if choice in ROUNDING)
            if not (self.has("context") and self.has("gpt2")):  # whose dropout masks are then other ones
                assert _first_losses(run) == pytest.approx(_first_losses(alone), rel=tolerance)
        else:
            run, unbroken = self.train("run", 3, WATCHED | ALONE | {"parallel.shard": "optimizer"}), alone
        assert bits(run) == bits(unbroken)
        assert list(run.evals)[-1] == list(unbroken.evals)[-1] and list(run.samples) == list(unbroken.samples)
        return run, unbroken

    def check_replay(self, run):
        ranks = self.ranks if self.is_bound_to_its_layout else 1
        replay = on_ranks(ranks, replay_step, str(run.path), run.last_step(), None, run.recipe.plain())[0]
        assert replay["reproduced"], replay["notes"]

    def check_use(self, run, unbroken):
        text = self.recipe["data"]["validation"]
        loss, other = (api.evaluate(each.path, data=text, limit=3, nproc=1)["loss"] for each in (run, unbroken))
        assert math.isfinite(loss) and loss == other
        try:
            (exported,) = api.export(run.path, self.folder / "export", ema=self.has("ema"))
        except InputError:
            assert not self.can_be_exported and not (self.folder / "export").exists()
        else:
            assert self.can_be_exported and exported.max_abs_diff < 1e-3

    @property
    def can_be_exported(self):
        """With its own code, or as a class of transformers."""
        if self.has("own attention", "own block", "carry", "wide stream"):
            return True
        return self.has("dense") or (self.has("balance loss") and self.has("llama", "granite"))


def _first_losses(run):
    """Before rounding has had time to change a sign in an update, or an expert."""
    return [line["loss"] for line in run.metrics][:2]
