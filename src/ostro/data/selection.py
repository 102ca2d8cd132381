"""Lists the files that a path matches, and selects those that are data of the right split.

Training, validation and test files are told apart by the conventions of `datasets`.
"""

import glob
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import reduce
from operator import and_
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from ruamel.yaml import YAML, YAMLError

from ostro.config.data import GLOB_SIGNS, Source
from ostro.data.formats import COMPRESSED, MDS, extension, format_by_name, what_is_unread
from ostro.errors import InputError
from ostro.progress import note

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

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying)([-_.][\w.-]+)?\.(txt|md|rst)"
    r"|(readme|licen[cs]e|copying|copyright|notice|changelog|citation|contributing|datasheet)(\.(txt|md|rst))?"
    r"|((sha\d*|md5|b2)[-_]?sums?|checksums?)(\.\w+)?|.*\.(sha\d*|md5|crc)(sum)?(\.txt)?|_success"
    r"|(metadata|manifest)(\.(jsonl?|csv|tsv|txt))?|(requirements|merges|vocab)\.txt"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|datapackage|croissant|state|meta|stats|index|config|vocab"
    r"|tokenizer|tokenizer_config|special_tokens_map|added_tokens|generation_config|model\.safetensors\.index)\.json"
)
_NOT_DATA_FOLDERS = {"__MACOSX", "__pycache__", "_temporary"}  # the last is what a failed Spark job leaves


@dataclass(frozen=True)
class Listing:
    names: list[str]
    kind: Literal["file", "folder", "glob"]  # a glob that matches a folder counts as one
    root: str  # the folder that was named, or the one in which a glob begins
    read: Callable[[str], bytes]

    def parts(self, name: str) -> tuple[str, ...]:
        """Split a name into its path components below the root."""
        path = PurePosixPath(name)
        return path.relative_to(self.root).parts if path.is_relative_to(self.root) else (path.name,)


def glob_root(pattern: str, names: list[str]) -> str:
    """Return the folder in which a glob begins. It is taken from a match, since the pattern may have escaped signs."""
    parts = PurePosixPath(pattern).parts
    fixed = next((n for n, part in enumerate(parts) if _has_wildcard(part)), len(parts))
    return str(PurePosixPath(*PurePosixPath(names[0]).parts[:fixed])) if names else ""


def _has_wildcard(part: str) -> bool:
    for sign in GLOB_SIGNS:
        part = part.replace(glob.escape(sign), "")
    return any(sign in part for sign in GLOB_SIGNS)


def list_local(location: str, cut_loops: bool = True) -> Listing:
    """List the files of a local path, folder or glob, without the hidden ones."""
    path = Path(location).expanduser()
    if not path.exists() and Path(f"{path}.idx").exists():  # Megatron names a pair by its prefix
        path = Path(f"{path}.bin")
    if path.suffix.lower() == ".idx":
        path = path.with_suffix(".bin")
    if path.is_file():
        return Listing([str(path)], "file", str(path.parent), _read)
    # pathlib's glob takes no absolute patterns, and would not leave hidden files out.
    matches = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    folders = {match for match in matches if match.is_dir()}
    found = {str(match) for match in matches if match not in folders}
    names = sorted(found.union(*(_walk(folder, cut_loops) for folder in folders)))
    root = str(path) if path.exists() else glob_root(str(path), names)
    return Listing(names, "folder" if folders else "glob", root, _read)


def _walk(folder: Path, cut_loops: bool) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        if cut_loops:
            folders[:] = [name for name in folders if not _leads_back(Path(parent, name))]
        yield from (str(Path(parent, name)) for name in files if not name.startswith("."))


def _leads_back(path: Path) -> bool:
    """Return whether a link leads to a folder that the walk has come through."""
    return path.is_symlink() and any(above.resolve().is_relative_to(path.resolve()) for above in path.parents)


def _read(name: str) -> bytes:
    try:
        return Path(name).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None


def some_of(names: list[str], listing: Listing | None = None, limit: int = 5) -> str:
    """Join the first few names, for a message."""
    shown = ["/".join(listing.parts(name)) if listing else name for name in names[:limit]]
    return ", ".join(shown) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def choose(listing: Listing, source: Source, use: Use | None) -> list[str]:
    """Select a listing's data files, and report the others. With no `use`, take those of every split."""
    if listing.kind == "file":
        if source.split not in (None, "all"):
            raise InputError(
                f"{source.location} is one file, which has no `split`. To cut text into documents, see `split_by`."
            )
        return listing.names
    names = [name for name in listing.names if extension(name) != ".idx" and not _is_hidden(listing.parts(name))]
    names = _without_runs(listing, names)
    _refuse_unread_layouts(listing, names, source)
    wanted = [name for name in names if not _NOT_DATA.fullmatch(PurePosixPath(name).name.lower())]
    known = [name for name in wanted if format_by_name(name)]
    if source.dtype:
        data = [name for name in known if format_by_name(name) == "tokens"] or wanted
    elif source.format:
        data = wanted
    else:  # arrays beside text are more often embeddings than tokens
        data = [name for name in known if extension(name) != ".npy"] or known
    if listing.kind == "glob" and not data:  # a pattern such as *.py means just what it matches
        data = wanted or names
        has_extensions = any(PurePosixPath(name).suffix not in {"", *COMPRESSED} for name in data)
        if has_extensions and not source.split and not all_name_a_split(listing, data):
            use = None  # its test_*.py are no split, as wiki.test.tokens beside wiki.train.tokens is
    data = _as_saved(listing, data)
    if others := sorted(set(names) - set(data)):
        if not data and (unread := next(filter(what_is_unread, others), None)):
            raise InputError(f"{unread} is {what_is_unread(unread)}.")
        note(
            f"Left out {len(others):,} file(s) in {source.location} that do not look like data: "
            f"{some_of(others, listing)}. To read one, name it, or give it a pattern of its own."
        )
    return choose_split(listing, data, source, use) if use and data else data


def _is_hidden(parts: tuple[str, ...]) -> bool:
    return any(part.startswith(".") or part in _NOT_DATA_FOLDERS for part in parts)


def _without_runs(listing: Listing, names: list[str]) -> list[str]:
    """Leave out Ostro's run folders.

    With `data.train=.` a run lies among its data, and its journals would be new files at the next launch.
    """
    records = (PurePosixPath(name) for name in names if name.endswith("/run.json"))
    present = set(names)
    runs = [str(record.parent) for record in records if str(record.with_name("recipe.yaml")) in present]
    if runs := [run for run in runs if run != listing.root]:
        note(f"Left out {len(runs):,} run folder(s) of Ostro's: {some_of(runs, listing)}.")
    within = tuple(f"{run}/" for run in runs)
    return [name for name in names if not name.startswith(within)]


def _refuse_unread_layouts(listing: Listing, names: list[str], source: Source) -> None:
    if listing.kind != "folder":
        return
    if any(extension(name) == ".mds" for name in names):
        raise InputError(f"{source.location} holds {MDS}.")
    if any("_delta_log" in listing.parts(name) for name in names):
        raise InputError(
            f"{source.location} holds a Delta Lake table, whose folder keeps the files of its old versions too. "
            "Save it as plain Parquet."
        )


def _as_saved(listing: Listing, names: list[str]) -> list[str]:
    """Keep only the files that `save_to_disk` lists in state.json. `map` and `filter` leave others beside them."""
    listed: dict[PurePosixPath, set[str]] = {}
    for name in listing.names:
        if (path := PurePosixPath(name)).name == "state.json" and (files := _listed_in(listing, name)) is not None:
            listed[path.parent] = files
    present = set(map(PurePosixPath, names))
    for folder, files in listed.items():
        if missing := sorted(file for file in files if folder / file not in present):
            raise InputError(f"{folder / 'state.json'} lists {missing[0]}, which is not there. Copy the folder again.")

    def is_saved(path: PurePosixPath) -> bool:
        if path.parent in listed:
            return path.name in listed[path.parent]
        return not re.fullmatch(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow", path.name)

    return [name for name in names if is_saved(PurePosixPath(name))] or names


def _listed_in(listing: Listing, state: str) -> set[str] | None:
    """Return the files that a state.json lists, or None if it is another tool's."""
    try:
        return {file["filename"] for file in json.loads(listing.read(state))["_data_files"]}
    except (ValueError, KeyError, TypeError, RecursionError):
        if state.removesuffix("state.json") + "dataset_info.json" in listing.names:
            raise InputError(f"{state} is damaged: it does not list the data set's files. Save it again.") from None
        return None


def choose_split(listing: Listing, names: list[str], source: Source, use: Use) -> list[str]:
    """Select the files of the split that the source names, or else of the one that suits their use."""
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
        note(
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
    """Assign each file a split by the first keyword in its path.

    A keyword that every file has, as in eval-set-train.csv, tells nothing.
    """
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
    """Read the splits of a saved `DatasetDict`, which has a folder for each, whatever its name."""
    roots = {path.parent for path in map(PurePosixPath, listing.names) if path.name == "dataset_dict.json"}
    folders = {name: PurePosixPath(name).parent for name in names}
    if not all(folder.parent in roots for folder in folders.values()):
        return None
    return {name: folder.name for name, folder in folders.items()}


def _of_card(listing: Listing, names: list[str], source: Source) -> Splits | None:
    """Read the splits from a hub repository's README, which may list the files of each configuration and split."""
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
