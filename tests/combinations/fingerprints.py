"""The last fingerprint of each run of the matrix, to show that a change of the code leaves the bits alone.

`python -m tests.combinations.fingerprints FILE` writes the file, or compares with it if it exists. Further arguments
are overrides of every run, as JSON. The bits are those of one kind of CPU, so record and compare on one machine.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from ostro.data.tokenizer import train_bpe
from tests.combinations.covering import covering
from tests.combinations.features import COSTLY, FEATURES, REFUSED
from tests.combinations.trial import ALONE, Trial
from tests.support import documents, tiny_recipe, write_corpus


def fingerprint(recipe, choices, folder, changes):
    folder.mkdir()
    trial = Trial(recipe, tuple(choices), folder, changes)
    run = trial.train("run", trial.ranks) if trial.is_bound_to_its_layout else trial.train("run", changes=ALONE)
    return run.metrics.last()["fingerprint"]


def main(file, changes="{}"):
    stored = json.loads(Path(file).read_text()) if Path(file).exists() else {}
    names = stored or [", ".join(run) for run in covering(FEATURES, REFUSED, COSTLY)[0]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ |= {"OSTRO_CACHE": str(folder / "cache"), "XDG_STATE_HOME": str(folder / "state")}
        train_bpe(documents(300), 301, None, None).save(folder / "tokenizer")
        recipe = tiny_recipe(write_corpus(folder), folder / "tokenizer")
        found = {
            name: fingerprint(recipe, name.split(", "), folder / str(number), json.loads(changes))
            for number, name in enumerate(names)
        }
    if not stored:
        Path(file).write_text(json.dumps(found, indent=1) + "\n")
    elif changed := [name for name in stored if found[name] != stored[name]]:
        raise SystemExit("\n".join([f"{len(changed)} of {len(stored)} runs have other bits:", *changed]))


if __name__ == "__main__":
    main(*sys.argv[1:])
