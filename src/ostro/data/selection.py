"""Which files of a folder or a glob are data. The others are named, since they might have been meant."""

import json
import re
from pathlib import PurePosixPath

from ostro.config.data import Source
from ostro.data.formats import COMPRESSED, MDS, extension, format_by_name, what_is_unread
from ostro.data.listing import Listing, some_of
from ostro.data.reporter import Reporter
from ostro.data.splits import Use, all_name_a_split, choose_split
from ostro.errors import InputError

_NOT_DATA_IN_V1 = {"readme.md", "dataset_info.json", "dataset_dict.json", "state.json"}
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying)([-_.][\w.-]+)?\.(txt|md|rst)"
    r"|(readme|licen[cs]e|copying|copyright|notice|changelog|citation|contributing|datasheet)(\.(txt|md|rst))?"
    r"|((sha\d*|md5|b2)[-_]?sums?|checksums?)(\.\w+)?|.*\.(sha\d*|md5|crc)(sum)?(\.txt)?|_success"
    r"|(metadata|manifest)(\.(jsonl?|csv|tsv|txt))?|(requirements|merges|vocab)\.txt"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|datapackage|croissant|state|meta|stats|index|config|vocab"
    r"|tokenizer|tokenizer_config|special_tokens_map|added_tokens|generation_config|model\.safetensors\.index)\.json"
)
_NOT_DATA_FOLDERS = {"__MACOSX", "__pycache__", "_temporary"}  # the last is what a failed Spark job leaves


def choose(listing: Listing, source: Source, use: Use | None, reporter: Reporter) -> list[str]:
    """With no `use`, the files of every split."""
    if listing.kind == "file":
        if source.split not in (None, "all"):
            raise InputError(
                f"{source.location} is one file, which has no `split`. To cut text into documents, see `split_by`."
            )
        return listing.names
    names = [name for name in listing.names if extension(name) != ".idx" and not _is_hidden(listing.parts(name))]
    names = _without_runs(listing, names, reporter)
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
        reporter.note(
            f"Left out {len(others):,} file(s) in {source.location} that do not look like data: "
            f"{some_of(others, listing)}. To read one, name it, or give it a pattern of its own."
        )
    return choose_split(listing, data, source, use, reporter) if use and data else data


def choose_as_in_v1(listing: Listing, source: Source, local: bool) -> list[str]:
    """As Ostro 0.1 chose, for the runs that it began."""
    known = {name for name in listing.names if format_by_name(name) and extension(name) != ".npy"}
    if listing.kind == "file" or (listing.kind == "glob" and not (local and known)):
        return listing.names
    readable = [name for name in listing.names if source.format or name in known]
    return [name for name in readable if PurePosixPath(name).name.lower() not in _NOT_DATA_IN_V1]


def _is_hidden(parts: tuple[str, ...]) -> bool:
    return any(part.startswith(".") or part in _NOT_DATA_FOLDERS for part in parts)


def _without_runs(listing: Listing, names: list[str], reporter: Reporter) -> list[str]:
    """With `data.train=.` a run lies among its data, and its journals would be new files at the next launch."""
    records = (PurePosixPath(name) for name in names if name.endswith("/run.json"))
    present = set(names)
    runs = [str(record.parent) for record in records if str(record.with_name("recipe.yaml")) in present]
    if runs := [run for run in runs if run != listing.root]:
        reporter.note(f"Left out {len(runs):,} run folder(s) of Ostro's: {some_of(runs, listing)}.")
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
    """`save_to_disk` lists its files in state.json. `map` and `filter` leave others beside them."""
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
    """None for another tool's state.json."""
    try:
        return {file["filename"] for file in json.loads(listing.read(state))["_data_files"]}
    except (ValueError, KeyError, TypeError, RecursionError):
        if state.removesuffix("state.json") + "dataset_info.json" in listing.names:
            raise InputError(f"{state} is damaged: it does not list the data set's files. Save it again.") from None
        return None
