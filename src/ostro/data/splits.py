"""Tells a folder's training, validation and test files apart, by the conventions of `datasets`."""

import re
from collections import Counter
from fnmatch import fnmatchcase
from functools import reduce
from operator import and_
from pathlib import PurePosixPath
from typing import Any, Literal

from ruamel.yaml import YAML, YAMLError

from ostro.config.data import Source
from ostro.data.listing import Listing, some_of
from ostro.data.reporter import Reporter
from ostro.errors import InputError

Use = Literal["train", "validation", "test"]
Splits = dict[str, str | None]  # each file's split, if it has one

_KEYWORDS = (
    dict.fromkeys(["train", "training"], "train")
    | dict.fromkeys(["validation", "valid", "val", "dev"], "validation")
    | dict.fromkeys(["test", "testing", "eval", "evaluation"], "test")
    # `datasets` knows none of these, and would train on them.
    | {"trainset": "train", "valset": "validation", "validset": "validation", "devset": "validation"}
    | {"testset": "test", "evalset": "test", "heldout": "heldout", "holdout": "heldout"}
)
_WORD = re.compile(r"h[eo]ld[-_ ]out(?![^\W\d_])|[^\W\d_]+")
_PREFERRED = {"train": ["train"], "validation": ["validation", "test"], "test": ["test", "validation"]}
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")  # as `push_to_hub` names them


def choose_split(listing: Listing, names: list[str], source: Source, use: Use, reporter: Reporter) -> list[str]:
    """The files of the split that the source names, or else of the one that suits their use."""
    if source.split == "all":
        return names
    declared = _of_dataset_dict(listing, names) or _of_card(listing, names, source)
    splits = declared or _by_name(listing, names, drop_common=not source.split)
    present = set(splits.values())
    if source.split:
        wanted: str | None = source.split if source.split in present else _KEYWORDS.get(source.split, source.split)
        if wanted not in present:
            raise _ask(listing, splits, f"{source.location} has no split {source.split!r}")
    elif len(present) == 1 or (use == "train" and present == {"train", None} and not declared):
        return names
    else:
        wanted = _plain_choice(listing, splits, bool(declared), source, use)
    taken = [name for name in names if splits[name] == wanted]
    if others := {name: split for name, split in splits.items() if split != wanted}:
        took = f"the {wanted} split" if wanted else "the files of no split"
        reporter.note(
            f"Reading {took} of {source.location}, {len(taken):,} file(s). Left out {_described(listing, others)}. "
            "The source's `split` chooses another, or `all`."
        )
    return taken


def _plain_choice(listing: Listing, splits: Splits, declared: bool, source: Source, use: Use) -> str | None:
    kinds = {split: _KEYWORDS.get(split or "", split) for split in splits.values()}
    if use == "train" and None in kinds and not declared:
        if "train" not in kinds:
            return None  # a corpus, with a held-out file beside it
    else:
        for kind in _PREFERRED[use]:
            if len(found := [split for split in kinds if kinds[split] == kind]) == 1:
                return found[0]
    raise _ask(listing, splits, f"It is not plain which files of {source.location} are the {use} data")


def _ask(listing: Listing, splits: Splits, problem: str) -> InputError:
    return InputError(
        f"{problem}. It has {_described(listing, splits)}. Set the source's `split` to one of these or to `all`, "
        "or name the files with a pattern."
    )


def _described(listing: Listing, splits: Splits) -> str:
    groups: dict[str, list[str]] = {}
    for name, split in splits.items():
        groups.setdefault(split or "no split", []).append(name)
    return "; ".join(f"{split} ({some_of(names, listing, 3)})" for split, names in groups.items())


def all_name_a_split(listing: Listing, names: list[str]) -> bool:
    return all(_keywords_in("/".join(listing.parts(name))) for name in names)


def _keywords_in(path: str) -> list[str]:
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", ".", path).lower()  # wikiTest
    words = (re.sub(r"[-_ ]", "", word) for word in _WORD.findall(apart))
    return [word for word in words if word in _KEYWORDS]


def _by_name(listing: Listing, names: list[str], drop_common: bool) -> Splits:
    """The first keyword in a file's path. One that every file has, as in eval-set-train.csv, tells nothing."""
    keywords = {name: _keywords_in("/".join(listing.parts(name))) for name in names}
    common = reduce(and_, map(Counter, keywords.values()))  # counted, for test-corpus/test.csv
    splits: Splits = {}
    for name, each in keywords.items():
        telling = list(Counter(each) - common) or ([] if drop_common else each)
        splits[name] = _KEYWORDS[telling[0]] if telling else None
        if splits[name] == "train":  # training-data/test.csv is held out, whatever its folder is called
            splits[name] = _KEYWORDS.get(PurePosixPath(name).name.lower().partition(".")[0], "train")
    if "train" in splits.values():  # then a shard of another name is of another split, such as `unsupervised`
        for name in names:
            if splits[name] is None and (shard := _SHARD.fullmatch(PurePosixPath(name).name)):
                splits[name] = shard[1]
    return splits


def _of_dataset_dict(listing: Listing, names: list[str]) -> Splits | None:
    """A saved `DatasetDict` has a folder for each split, whatever its name."""
    roots = {path.parent for path in map(PurePosixPath, listing.names) if path.name == "dataset_dict.json"}
    folders = {name: PurePosixPath(name).parent for name in names}
    if not all(folder.parent in roots for folder in folders.values()):
        return None
    return {name: folder.name for name, folder in folders.items()}


def _of_card(listing: Listing, names: list[str], source: Source) -> Splits | None:
    """A hub repository's README may list the files of each configuration and split."""
    card = next((name for name in listing.names if listing.parts(name) == ("README.md",)), None)
    if card is None or listing.kind != "folder":
        return None
    header = re.match(r"\s*---\r?\n(.*?)\n---", listing.read(card).decode("utf-8-sig", "replace"), re.S)
    try:
        configs = YAML(typ="safe").load(header[1])["configs"] if header else []
        found = {str(config["config_name"]): _of_config(listing, names, config) for config in configs}
    except (YAMLError, KeyError, TypeError, AttributeError, RecursionError):  # any other README
        return None
    present = {config: splits for config, splits in found.items() if any(splits.values())}
    if any(splits != next(iter(present.values())) for splits in present.values()):
        raise InputError(
            f"{source.location} has the configurations {some_of(list(present))}, which may overlap. Name it as "
            "`dataset` with a `config`, name the files with a pattern, or set the source's `split` to `all`."
        )
    return next(iter(present.values()), None)


def _of_config(listing: Listing, names: list[str], config: dict[str, Any]) -> Splits:
    splits: Splits = dict.fromkeys(names)
    if "data_files" not in config:  # its folder's files then go by their names
        inside = [name for name in names if PurePosixPath(*listing.parts(name)).is_relative_to(config["data_dir"])]
        by_name = _by_name(listing, inside, drop_common=True) if inside else {}
        return splits | (by_name if any(by_name.values()) else dict.fromkeys(inside, "train"))
    for entry in _as_list(config["data_files"]):
        split, patterns = (str(entry["split"]), entry["path"]) if isinstance(entry, dict) else ("train", entry)
        for pattern in _as_list(patterns):
            whole = str(PurePosixPath(config.get("data_dir", ""), pattern)).replace("**/", "*")
            splits |= {name: split for name in names if fnmatchcase("/".join(listing.parts(name)), whole)}
    return splits


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
