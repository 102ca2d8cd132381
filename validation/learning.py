"""Does a small model learn more than word frequencies? Compares its validation loss with a unigram model's."""

import argparse
import tempfile

import numpy as np

from benchmarks.common import show
from ostro import api
from ostro.data.validation import validation_windows
from ostro.runs.folder import RunFolder

RECIPE = {
    "model": {"layers": 2, "width": 64, "heads": 2},
    "data": {"seq_len": 64},
    "train": {"steps": 300, "batch_size": 16},
    "optim": {"lr": 5e-3},
    "eval": {"max_tokens": 32768},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("validation")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        paths = {"run_dir": f"{scratch}/run", "data.train": options.train, "data.validation": options.validation}
        result = api.train(RECIPE, paths)
        run = RunFolder(result.run_dir)
        corpus = run.batches().corpus
        recipe = run.recipe
    train = corpus.train[0].stream
    (held,) = corpus.validation.values()
    windows = validation_windows(held, recipe.data.seq_len, recipe.eval.max_tokens)
    targets = np.concatenate([held.read(window.start + 1, window.targets) for window in windows])
    counts = np.bincount(train.read(0, train.size), minlength=corpus.tokenizer.size)
    # The baseline gets the smoothing that suits the validation tokens best.
    unigram = min(-np.log((counts + k)[targets] / (counts + k).sum()).mean() for k in np.geomspace(0.01, 2, 30))
    show(
        ["on the same tokens", "loss"], ["unigram frequencies", float(unigram)], ["Ostro", *result.validation.values()]
    )


if __name__ == "__main__":
    main()
