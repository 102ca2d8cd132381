"""Reads a tokenizer's folder as transformers 5's AutoTokenizer does, without transformers."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from ostro.data.companions import is_export
from ostro.data.tokenizer_classes import CLASSES, GENERIC, Settings, class_name, impose, with_defaults
from ostro.errors import InputError
from ostro.files import read_json

log = logging.getLogger("ostro")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_LISTS = ("extra_special_tokens", "additional_special_tokens")
_SWITCHES = (
    "add_prefix_space",
    "legacy",
    "do_lower_case",
    "strip_accents",
    "tokenize_chinese_chars",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
)
_AS_WRITTEN = "To take the tokenizer.json as it is written, name that file as the tokenizer."


@dataclass(frozen=True)
class LoadedTokenizer:
    backend: Any
    settings: Settings  # those of tokenizer_config.json, with the defaults filled in and each role's token as text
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


def read_tokenizer(path: Path, as_written: bool) -> LoadedTokenizer:
    """`as_written` applies no tokenizer class. A file of another name than tokenizer.json has no settings."""
    backend = read_backend(path)
    if path.name != "tokenizer.json":
        return LoadedTokenizer(backend, {}, *_added_around(backend))
    try:
        return _read(backend, path.parent, as_written)
    except (TypeError, AttributeError, KeyError, ValueError, OverflowError) as error:  # a value of the wrong type
        raise InputError(
            f"The tokenizer's settings in {path.parent} are not as transformers writes them "
            f"({type(error).__name__}: {error}). Fetch them again, or save them with save_pretrained."
        ) from None


def _read(backend: Any, folder: Path, as_written: bool) -> LoadedTokenizer:
    settings = read_if_there(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # the older layout
        settings |= read_if_there(folder / "special_tokens_map.json")
    if strange := [key for key in _SWITCHES if not isinstance(settings.get(key), bool | None)]:
        raise TypeError(f"{strange[0]} is {settings[strange[0]]!r}, not true or false")
    name = GENERIC if as_written else _class_of(folder, settings, backend)
    chosen = CLASSES.get(name)
    if chosen:
        settings = with_defaults(name, settings)
        unknown = _token(settings["unk_token"]).content if settings["unk_token"] else ""
        if chosen.unknown_id not in (None, backend.token_to_id(unknown)):
            raise InputError(
                f"A {name} has {unknown} at {chosen.unknown_id}, and that of {folder} has not. {_AS_WRITTEN}"
            )
        if changed := impose(chosen, settings, backend):
            log.info(
                "As in transformers 5, %s replaces the %s of %s. %s", name, ", ".join(changed), folder, _AS_WRITTEN
            )
    named = _named_tokens(settings)
    declared = _declared_tokens(folder, settings, backend, {token.content for token in named})
    if chosen:
        backend = _with_only(declared, backend)
    _add_tokens(backend, declared, named)
    settings |= {key: _token(value).content for key, value in settings.items() if _is_role(key, value)}
    if chosen and chosen.around:
        before, after = ([settings[f"{role}_token"]] if role else [] for role in chosen.around)
    else:
        before, after = _added_around(backend)
    if settings.get("add_bos_token") and not before:
        log.warning(
            "%s has add_bos_token, which transformers 5 ignores. To train with a BOS, set tokenizer.bos.", folder
        )
    return LoadedTokenizer(backend, settings, before, after)


def _class_of(folder: Path, settings: Settings, backend: Any) -> str:
    config = read_if_there(folder / "config.json")
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    # An export's weights were trained on the file as it is written, whatever is imposed on their model type.
    is_ours = named == "PreTrainedTokenizerFast" and is_export(folder)
    name = GENERIC if is_ours else class_name(named, config.get("model_type"), backend)
    if unknown := [key for key in ("fix_mistral_regex", "fast_tokenizer_files") if settings.get(key)]:
        raise InputError(f"The tokenizer in {folder} has {unknown[0]}, which Ostro does not implement. {_AS_WRITTEN}")
    if name not in (GENERIC, *CLASSES):
        if settings.get("auto_map"):
            raise InputError(f"The tokenizer in {folder} is a {name}, whose code Ostro does not run. {_AS_WRITTEN}")
        log.warning("Ostro knows no %s, and takes the tokenizer.json of %s as it is written.", name, folder)
    if name in CLASSES and (kind := type(backend.model).__name__) != CLASSES[name].kind:
        raise InputError(
            f"To transformers {folder} holds a {name}, but its vocabulary is {kind}. "
            'Put "tokenizer_class": "PreTrainedTokenizerFast" in its tokenizer_config.json.'
        )
    return name


def _token(value: str | dict[str, Any], **forced: bool) -> Any:
    if isinstance(value, str):
        return AddedToken(value, special=True)
    return AddedToken(value["content"], **{flag: value[flag] for flag in FLAGS if flag in value} | forced)


def _is_role(key: str, value: Any) -> bool:
    """A model may have roles of its own, such as image_token."""
    return value is not None if key in _ROLES else key.endswith("_token") and isinstance(value, str | dict)


def _named_tokens(settings: Settings) -> list[Any]:
    """In the order in which those that are new get their ids."""
    values = [settings[key] for key in dict.fromkeys([*_ROLES, *settings]) if _is_role(key, settings.get(key))]
    listed: Any = next(filter(None, map(settings.get, _LISTS)), [])
    if not isinstance(listed, list | dict):
        raise TypeError(f"the extra special tokens are {listed!r}, not a list")
    values += listed.values() if isinstance(listed, dict) else listed
    return [token for token in (_token(value, special=True) for value in values) if token.content]


def _declared_tokens(folder: Path, settings: Settings, backend: Any, special: set[str]) -> list[Any]:
    """The added tokens, in the order of their ids."""
    if "added_tokens_decoder" in settings:
        tokens = {int(index): _token(dict(value)) for index, value in settings["added_tokens_decoder"].items()}
    else:
        tokens = {
            int(index): AddedToken(text, special=text in special, normalized=text not in special)
            for text, index in read_if_there(folder / "added_tokens.json").items()
        }
        tokens |= backend.get_added_tokens_decoder()
    return [tokens[index] for index in sorted(tokens)]


def _with_only(declared: list[Any], backend: Any) -> Any:
    """A class knows of no added tokens but those that are declared."""
    texts = {token.content for token in declared}
    if all(token.content in texts for token in backend.get_added_tokens_decoder().values()):
        return backend
    return tokenizers.Tokenizer.from_str(json.dumps(json.loads(backend.to_str()) | {"added_tokens": []}))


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
