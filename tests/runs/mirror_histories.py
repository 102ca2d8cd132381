"""Random histories of one mirrored run on two machines, each a few real launches with faults between and within them.

`python -m tests.runs.mirror_histories COUNT [URL]` runs many.
"""

import logging
import random
import shutil
import sys
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from ostro import api, extend
from ostro.api import OstroError
from ostro.runs import mirror, remote
from ostro.runs.store import Store, StoreError
from tests.support import RunFolder, bits, documents, events, tiny_recipe, write_corpus

STEPS, PERMANENT, ANCHOR = 20, 3, 8
PLAIN = {"train.steps": STEPS, "train.batch_size": 2, "model.layers": 1, "eval.sample_tokens": 0, "eval.max_tokens": 1}
PLAIN |= {"checkpoint.every": 2, "checkpoint.keep": 2, "checkpoint.permanent": PERMANENT}
DIVERGING = PLAIN | {"guard.anchor_every": ANCHOR, "guard.patience": 2, "guard.lookback": 1, "optim.warmup_steps": 0}
DIVERGING |= {"optim.schedule": [[0, 1], [12, 1], [13, 1e5], [14, 1]], "checkpoint.permanent_weights_only": True}


class Faults(extend.Callback):
    """Kills the launch before a step, and takes the store away for some of its calls. A kill ends the uploads too."""

    def __init__(self, kill_at=None, away=range(0)):
        self.kill_at, self.away, self.calls = kill_at, away, 0

    def before_step(self, step):
        if step == self.kill_at:
            raise KeyboardInterrupt

    @contextmanager
    def in_the_store(self):
        calling = Store._calling

        def unless_away(store, action):
            self.calls += 1
            if self.calls in self.away:
                raise StoreError("The store is away.")
            return calling(store, action)

        threads = set(threading.enumerate())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Store, "_calling", unless_away)
            patch.setattr(mirror, "POLL_SECONDS", 0.003)
            patch.setattr(mirror, "RETRY_WAITS", (0.003,))
            yield
            for thread in set(threading.enumerate()) - threads:
                if thread.name.endswith("(work)"):  # the saver and the mirror of a launch that was killed
                    thread.join()


class History:
    def __init__(self, recipe, settings, unbroken, folder, url, seed):
        self.recipe, self.unbroken, self.folder, self.url = recipe, unbroken, folder, url
        self.settings = settings | {"run_dir": str(folder / "run"), "checkpoint.mirror": url}
        self.draw, self.told = random.Random(seed), [f"seed {seed}"]
        self.attempts = len(events(unbroken, "rollback"))
        self.counts = Counter()

    def play(self):
        for _ in range(self.draw.randint(3, 6)):
            machine = self.folder / self.draw.choice("ab")
            self.counts[self.disturb(machine)] += 1
            first = self.draw.choice([1, 1, self.draw.randint(1, 200)])
            away = self.draw.choice([range(0), range(0), range(first, 10**9), range(first, first + 12)])
            kill_at = self.draw.choice([None, self.draw.randint(1, STEPS)])
            self.counts.update({"kills": bool(kill_at), "outages": bool(away)})
            self.launch(machine, self.draw.randint(1, STEPS + 3), Faults(kill_at, away))
        assert self.launch(self.folder / self.draw.choice("ab"), None, Faults()).finished, self.told

    def disturb(self, machine):
        backup, fault = machine.with_suffix(".old"), self.draw.choice(["lost", "copied", "copied", "stale", "none"])
        self.told.append(f"{machine.name} {fault}")
        source, target = {"copied": (machine, backup), "stale": (backup, machine)}.get(fault, (None, machine))
        if fault == "none" or (source and not source.exists()):
            return "undisturbed"
        shutil.rmtree(target, ignore_errors=True)
        if source:
            shutil.copytree(source, target)
        return f"folders {fault}"

    def launch(self, machine, stop_at, faults):
        run, result = RunFolder(self.folder / "run"), None
        if machine.exists():
            machine.rename(run.path)
        if self.was_begun_apart(run):
            with pytest.raises(OstroError, match="holds another run"):
                api.train(self.recipe, self.settings, nproc=1)
            shutil.rmtree(run.path)
            self.counts["second beginnings refused"] += 1
        before = self.in_mirror(), self.in_folder(run)
        with faults.in_the_store():
            try:
                result = api.train(self.recipe, self.settings, nproc=1, stop_at=stop_at, callbacks=[faults])
                self.told.append(f"to {result.step}")
            except (KeyboardInterrupt, OstroError) as error:
                self.told.append(f"to {stop_at}, kill at {faults.kill_at}, away {faults.away}: {error!r}")
                assert faults.away or isinstance(error, KeyboardInterrupt), self.told
        after = self.in_mirror(), self.in_folder(run)
        for place, then, now in zip(("mirror", "folder"), before, after):
            needed = {step for step in then if step % PERMANENT == 0 or step == max(then) >= max(now, default=0)}
            assert needed <= now, f"The {place} has lost {needed - now}: {self.told}"
        if result:  # so its exit status is 0
            assert max(after[0], default=0) >= max(after[1]), f"The mirror is behind: {self.told}"
        if result and result.finished:
            assert bits(run) == bits(self.unbroken) == bits(RunFolder(self.fetched())), self.told
        if run.path.exists():
            run.path.rename(machine)
        self.counts["launches"] += 1
        return result

    def was_begun_apart(self, run):
        """Both machines have begun the run, since the first could upload nothing."""
        own, theirs = run.path / remote.IDENTITY, remote.Contents(Store(self.url)).identity
        return run.has_begun() and theirs and theirs != (own.exists() and own.read_bytes())

    def fetched(self):
        Store(self.url).download("metrics.jsonl", self.folder / "fetched/metrics.jsonl")
        return self.folder / "fetched"

    def in_mirror(self):
        found = remote.Contents(Store(self.url))
        assert all(found.files[step] >= each["files"].keys() for step, each in found.manifests.items()), self.told
        return self.stood_on(found.manifests.values())

    def in_folder(self, run):
        folders = [run, *map(RunFolder, run.path.glob("set-aside-*"))]
        return self.stood_on(each.manifest for folder in folders for each in folder.checkpoints.all())

    def stood_on(self, manifests):
        """Return the steps of those that the finished run descends from."""
        steps = set()
        for manifest in manifests:
            step = manifest["ledger"]["step"]
            if step <= ANCHOR or len(manifest["state"]["guard"]["rollbacks"]) == self.attempts:
                assert not step or manifest["fingerprint"] == self.unbroken.metrics.at(step)["fingerprint"], self.told
                steps.add(step)
        return steps


def check(recipe, folder, url, seeds):
    """Play a history for each seed, the odd ones with a rollback, and return how often each thing happened."""
    counts, kinds = Counter(), []
    for number, settings in enumerate((PLAIN, DIVERGING)):
        done = api.train(recipe, settings | {"run_dir": str(folder / f"unbroken-{number}")}, nproc=1)
        kinds.append((settings, RunFolder(done.run_dir)))
        assert len(events(kinds[-1][1], "rollback")) == number
    for seed in seeds:
        history = History(recipe, *kinds[seed % 2], folder / str(seed), f"{url}/{seed}", seed)
        history.play()
        shutil.rmtree(history.folder)
        counts += history.counts
    return counts


if __name__ == "__main__":
    from ostro.data.tokenizer import train_bpe

    logging.getLogger("ostro").addHandler(logging.NullHandler())
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        train_bpe(documents(300), 301, None, None).save(home / "tokenizer")
        store = sys.argv[2] if sys.argv[2:] else f"file://{home}/store"
        print(dict(check(tiny_recipe(write_corpus(home), home / "tokenizer"), home, store, range(int(sys.argv[1])))))
