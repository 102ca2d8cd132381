"""The small files of a tokenizer's or a model's folder, and how a tokenizer is read from them.

tokenizer.json is taken as it is written, with the tokens that the other files add, since that is how a model was
trained. transformers 5 rebuilds some tokenizers from their class instead, which drops steps such as SmolLM2's
splitting of digits, and it ignores `add_bos_token`.
"""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from ostro.errors import InputError
from ostro.files import read_json, replacing

Files = dict[str, bytes]  # by path within the folder
TOKENIZER_SETTINGS = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
# Ostro reads none of these, but other programs do: llama.cpp needs the tokenizer.model of a Gemma or a Llama 2.
TOKENIZER_EXTRAS = [
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
NOTICES = [
    spelling + ending
    for name in ("LICENSE", "LICENCE", "NOTICE", "COPYING", "USE_POLICY")
    for spelling in (name, name.capitalize(), name.lower())
    for ending in ("", ".txt", ".md", "-MODEL")
]
CARD = "README.md"
MODEL_FILES = ["config.json", "generation_config.json", CARD, *NOTICES]
CARD_MARK = "- ostro\n"  # a tag in the model card, by which an earlier export is known

Settings = dict[str, Any]
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_LISTS = ("extra_special_tokens", "additional_special_tokens")
_SWITCHES = ("add_bos_token", "add_prefix_space", "clean_up_tokenization_spaces", "split_special_tokens")


def matching(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()})


def read_files(folder: Path, patterns: list[str], strict: bool = False) -> Files:
    """Read the matching files of a folder.

    A link to an unrelated file is never followed, since a copy may be published. `strict` refuses one.
    """
    paths = matching(folder, patterns)
    files = {}
    for path in paths:
        target = path.resolve()
        in_hub_cache = "blobs" in target.parts and re.fullmatch(r"[0-9a-f]{40,}", target.name)
        if target.name == path.name or in_hub_cache or folder / target.name in paths:
            try:
                files[path.relative_to(folder).as_posix()] = path.read_bytes()
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror}. Fetch it again, or remove it.") from None
        elif strict:
            raise InputError(f"{path} is a link to {target}, which would be copied. Remove it, or put the file there.")
        else:
            logging.getLogger("ostro").warning("Leaving out %s, which is a link to %s.", path, target)
    return files


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content)


def remove_files(folder: Path, paths: list[Path]) -> None:
    """Delete files, and the subfolders that this leaves empty."""
    for path in paths:
        path.unlink()
        if path.parent != folder and not any(path.parent.iterdir()):
            path.parent.rmdir()


def front_matter(card: bytes) -> str:
    """Return the YAML at the top of a model card."""
    found = re.match(r"---\n(.*?\n)---", card.decode("utf-8-sig", "replace").replace("\r\n", "\n"), re.DOTALL)
    return found[1] if found else ""


def is_export(folder: Path) -> bool:
    return (folder / CARD).is_file() and CARD_MARK in front_matter((folder / CARD).read_bytes())


@dataclass(frozen=True)
class LoadedTokenizer:
    backend: Any
    settings: Settings  # those of tokenizer_config.json, with each role's token as text
    before: list[str]  # the tokens that it adds to a text
    after: list[str]


def read_backend(path: Path) -> Any:
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises plain `Exception`
        raise InputError(
            f"Cannot read a tokenizer from {path}: {error}. Ostro needs a tokenizer.json; transformers "
            "writes one with AutoTokenizer.from_pretrained(...).save_pretrained(...)."
        ) from None
    backend.no_padding()
    backend.no_truncation()
    return backend


def read_if_there(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def read_tokenizer(path: Path) -> LoadedTokenizer:
    """Read a tokenizer file, and the settings beside it if it is named tokenizer.json."""
    backend = read_backend(path)
    if path.name != "tokenizer.json":
        return LoadedTokenizer(backend, {}, *_added_around(backend))
    try:
        return _read(backend, path.parent)
    except (TypeError, AttributeError, KeyError, ValueError, OverflowError) as error:  # a value of the wrong type
        raise InputError(
            f"The tokenizer's settings in {path.parent} are not as transformers writes them "
            f"({type(error).__name__}: {error}). Fetch them again, or save them with save_pretrained."
        ) from None


def _read(backend: Any, folder: Path) -> LoadedTokenizer:
    settings = read_if_there(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # the older layout
        settings |= read_if_there(folder / "special_tokens_map.json")
    if strange := [key for key in _SWITCHES if not isinstance(settings.get(key), bool | None)]:
        raise TypeError(f"{strange[0]} is {settings[strange[0]]!r}, not true or false")
    if settings.get("fix_mistral_regex"):
        raise InputError(f"The tokenizer in {folder} has fix_mistral_regex. Save it again with transformers.")
    named = _named_tokens(settings)
    _add_tokens(backend, _declared_tokens(folder, settings, backend, {token.content for token in named}), named)
    settings |= {key: _token(value).content for key, value in settings.items() if _is_role(key, value)}
    before, after = _added_around(backend)
    if settings.get("add_bos_token") is not None and settings.get("bos_token"):
        before = (before or [settings["bos_token"]]) if settings["add_bos_token"] else []
    return LoadedTokenizer(backend, settings, before, after)


def _token(value: str | dict[str, Any], **forced: bool) -> Any:
    if isinstance(value, str):
        return AddedToken(value, special=True)
    return AddedToken(value["content"], **{flag: value[flag] for flag in FLAGS if flag in value} | forced)


def _is_role(key: str, value: Any) -> bool:
    """Return whether a setting names a special token. A model may have roles of its own, such as image_token."""
    return value is not None if key in _ROLES else key.endswith("_token") and isinstance(value, str | dict)


def _named_tokens(settings: Settings) -> list[Any]:
    """List the special tokens that the settings name, in the order in which new ones get their ids."""
    values = [settings[key] for key in dict.fromkeys([*_ROLES, *settings]) if _is_role(key, settings.get(key))]
    listed: Any = next(filter(None, map(settings.get, _LISTS)), [])
    if not isinstance(listed, list | dict):
        raise TypeError(f"the extra special tokens are {listed!r}, not a list")
    values += listed.values() if isinstance(listed, dict) else listed
    return [token for token in (_token(value, special=True) for value in values) if token.content]


def _declared_tokens(folder: Path, settings: Settings, backend: Any, special: set[str]) -> list[Any]:
    """Return the added tokens, in the order of their ids."""
    if "added_tokens_decoder" in settings:
        tokens = {int(index): _token(dict(value)) for index, value in settings["added_tokens_decoder"].items()}
    else:
        tokens = {
            int(index): AddedToken(text, special=text in special, normalized=text not in special)
            for text, index in read_if_there(folder / "added_tokens.json").items()
        }
        tokens |= backend.get_added_tokens_decoder()
    return [tokens[index] for index in sorted(tokens)]


def _add_tokens(backend: Any, declared: list[Any], named: list[Any]) -> None:
    present = backend.get_added_tokens_decoder().values()
    same = set(map(repr, present))
    special = {token.content for token in named}
    new = [token for token in declared if repr(token) not in same]
    known = {token.content for token in (*present, *new)}
    new += [token for token in named if token.content not in known]
    for token in new:
        if token.content in special:
            token.special = True
    if new:
        backend.add_tokens(new)


def _added_around(backend: Any) -> tuple[list[str], list[str]]:
    if backend.post_processor is None:
        return [], []
    probe = backend.encode("a", add_special_tokens=True)
    mask = [*probe.special_tokens_mask, 0]
    start = mask.index(0)
    return probe.tokens[:start], [token for token, special in zip(probe.tokens[start:], mask[start:]) if special]
