"""What a run keeps on record of its data, and how it finds the same data again."""

from typing import Any

from ostro.config.data import DataSection
from ostro.data.corpus import Corpus, open_corpus
from ostro.data.home import Reporter
from ostro.data.tokenizer import Tokenizer
from ostro.errors import InputError

Record = dict[str, Any]  # the data's keys in a run's run.json


def begin_corpus(
    data: DataSection, tokenizer: Tokenizer, parent: Record | None, reporter: Reporter | None = None
) -> Corpus:
    """The data of a new run. `parent` is the record of the run that it is forked from."""
    return open_corpus(data, tokenizer, reporter)


def record_of(corpus: Corpus) -> Record:
    return {"data": corpus.identity()}


def pin_revisions(data: DataSection, earlier: DataSection | None) -> DataSection:
    """The data section of the resolved recipe. `earlier` is that of the run which this one goes on from."""
    return data


def reopen_corpus(
    data: DataSection, tokenizer: Tokenizer, record: Record, run: str, reporter: Reporter | None = None
) -> Corpus:
    corpus = open_corpus(data, tokenizer, reporter)
    for old, new in zip(record["data"], corpus.identity()):
        if old["digest"] != new["digest"]:
            raise InputError(
                f"The training data has changed since {run} began: {_what_changed(old, new)}. "
                "Put the old data back, or choose a new run_dir: with fork.from, it goes on from these weights."
            )
    return corpus


def _what_changed(old: dict[str, Any], new: dict[str, Any]) -> str:
    before, after = set(old["files"].values()), set(new["files"].values())
    fresh = [name for name, content in new["files"].items() if content not in before]
    gone = [name for name, content in old["files"].items() if content not in after]
    if fresh:
        return f"{fresh[0]} is new or was edited" + (f", and {len(fresh) - 1} more" if fresh[1:] else "")
    if gone:
        return f"{gone[0]} is missing" + (f", and {len(gone) - 1} more" if gone[1:] else "")
    return f"its files are ordered, read or held out differently ({old['tokens']:,} tokens, now {new['tokens']:,})"
