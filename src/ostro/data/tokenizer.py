"""A tokenizer with its BOS and EOS resolved: loading, saving, training, and a recipe's changes to it."""

import copy
import hashlib
import json
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from ostro.config.data import TokenizerSection
from ostro.data import tokenizer_files
from ostro.data.tokenizer_files import (
    FLAGS,
    MODEL_FILES,
    TOKENIZER_EXTRAS,
    TOKENIZER_SETTINGS,
    Files,
    LoadedTokenizer,
    read_if_there,
    read_tokenizer,
)
from ostro.errors import InputError
from ostro.files import write_json, write_text
from ostro.hub import fetch

DEFAULT = "openai-community/gpt2"
END_OF_TEXT = "<|endoftext|>"
BASE_MODEL = "base_model"  # the subfolder of a saved tokenizer that holds its `model_files`
# The settings that a run on conversations leaves: how they were read, and in earlier releases the token to stop at.
CHAT, END_OF_TURN = "ostro_chat", "end_of_turn_token"
ALIAS = "93027184650128374655214"  # begins the name under which a special token is hidden from text
TEMPLATE = "chat_template.jinja"
_MORE_TEMPLATES = "additional_chat_templates/"
_USUAL_EOS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_KEPT_SETTINGS = (
    "additional_special_tokens",
    "extra_special_tokens",
    "chat_template",
    CHAT,
    "add_prefix_space",
    "padding_side",
    "truncation_side",
    "split_special_tokens",
    "clean_up_tokenization_spaces",
)
# What clean_up_tokenization_spaces closes up, in this order.
_CLOSED_UP = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")

_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")


class Tokenizer:
    """A `tokenizers` tokenizer with its BOS and EOS, and the files that came with it.

    Text that spells a special token stays text, except in a prompt. Only Ostro adds BOS and EOS.
    """

    def __init__(self, backend: Any, eos: str, bos: str | None = None) -> None:
        for key, token in (("eos", eos), ("bos", bos)):
            if token is not None and backend.token_to_id(token) is None:
                raise InputError(f"tokenizer.{key} is {token!r}, which is not in the tokenizer's vocabulary.")
        self.backend = backend
        self.eos = eos
        self.bos = bos
        self.eos_id: int = backend.token_to_id(eos)
        self.bos_id: int | None = None if bos is None else backend.token_to_id(bos)
        self.suffix: list[int] = []  # what transformers would add after a text
        self.settings: dict[str, Any] = {}  # of tokenizer_config.json: other special tokens, templates
        self.files: Files = {}  # those of `TOKENIZER_EXTRAS` that it came with
        self.model_files: Files = {}  # the configs and the licence of the model that it came with
        self._length: int = max(backend.get_vocab().values()) + 1
        # Adding a token again clears its flags, so one that swallows spaces is left as it is.
        added = backend.get_added_tokens_decoder().values()
        flagged = {each.content for each in added if each.special and (each.lstrip or each.rstrip or each.single_word)}
        backend.add_special_tokens([token for token in (eos, bos or eos) if token not in flagged])
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        # So that a saved copy adds what training added before a text, and nothing after it.
        backend.post_processor = processors.TemplateProcessing(
            single=["$A"] if bos is None else [bos, "$A"],
            pair=["$A", "$B:1"] if bos is None else [bos, "$A", "$B:1"],
            special_tokens=[] if bos is None else [(bos, self.bos_id)],
        )

    @cached_property
    def size(self) -> int:
        """The rows that a model needs. Its own model may have none for special tokens that no text gives."""
        rows = self.model_config("config.json").get("vocab_size")
        if not isinstance(rows, int) or not max(self.eos_id, self.start_id) < rows < self._length:
            return self._length
        added = self.backend.get_added_tokens_decoder()
        spare = all(index in added and added[index].special for index in range(rows, self._length))
        return rows if spare else self._length

    @property
    def prefix(self) -> list[int]:
        """The tokens that every document begins with."""
        return [] if self.bos_id is None else [self.bos_id]

    @property
    def start_id(self) -> int:
        """The token that the model saw just before each document's text."""
        return self.eos_id if self.bos_id is None else self.bos_id

    @property
    def named_bos(self) -> str | None:
        """transformers' bos_token, which a tokenizer may name without adding it to a text."""
        return self.settings.get("bos_token") or self.bos

    @property
    def end_of_turn_ids(self) -> list[int]:
        """The tokens that have ended the assistant's turns, for a model that Ostro has trained on conversations."""
        tokens = [self.settings.get(END_OF_TURN), *self.settings.get(CHAT, {}).get("ends", ())]
        return [self.backend.token_to_id(token) for token in tokens if token]

    @cached_property
    def digest(self) -> str:
        size = "" if self.size == self._length else f" {self.size}"  # which decides the width of cached tokens
        return hashlib.sha256(f"{self.eos_id} {self.bos_id} {self.backend.to_str()}{size}".encode()).hexdigest()

    @property
    def special_tokens(self) -> list[str]:
        return [token.content for _, token in sorted(self.backend.get_added_tokens_decoder().items()) if token.special]

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """A regular expression that finds where a text spells a special token."""
        return re.compile("|".join(map(re.escape, sorted(self.special_tokens, key=len, reverse=True))))

    @property
    def chat_templates(self) -> dict[str, str]:
        """The chat templates by name. As in transformers, files win over tokenizer_config.json."""
        paths = {name: Path(name).stem for name in self.files if name.startswith(_MORE_TEMPLATES)}
        paths |= {TEMPLATE: "default"} if TEMPLATE in self.files else {}
        try:
            if paths:
                return {name: self.files[path].decode().replace("\r\n", "\n") for path, name in paths.items()}
            given = self.settings.get("chat_template") or {}
            if isinstance(given, list):
                return {each["name"]: each["template"] for each in given}
            return {"default": given} if isinstance(given, str) else dict(given)
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"The tokenizer's chat template is damaged ({error!r}). Fetch it again.") from None

    def set_chat_templates(self, templates: dict[str, str]) -> None:
        stale = ("chat_template", CHAT, END_OF_TURN)
        self.settings = {key: value for key, value in self.settings.items() if key not in stale}
        self.files = {name: content for name, content in self.files.items() if "chat_template" not in name}
        for name, text in templates.items():
            self.files[TEMPLATE if name == "default" else f"{_MORE_TEMPLATES}{Path(name).name}.jinja"] = text.encode()

    def reading_as_tokens(self, special: Collection[str], is_strict: bool = True) -> "Tokenizer":
        """Return a copy for `encode` alone, to which text that spells one of these special tokens is that token."""
        if special:
            return self._reading(self._changed(special, hides=is_strict and self.spells_special_tokens))
        return self if is_strict else self._reading(self.backend)

    def reading_aliases(self) -> "Tokenizer":
        """Return a copy for `encode` alone, to which special tokens are text, and only their aliases are tokens."""
        backend = self._changed((), hides=True)
        backend.encode_special_tokens = False
        return self._reading(backend)

    def reading_prompts(self) -> "Tokenizer":
        """Return a copy for `encode` alone, to which text that spells any special token is that token."""
        return self._reading(self._prompt_backend)

    def _reading(self, backend: Any) -> "Tokenizer":
        reader = copy.copy(self)
        reader.text_backend = backend
        return reader

    @cached_property
    def spells_special_tokens(self) -> bool:
        """True if special tokens are ordinary pieces of the vocabulary too, as they are under Unigram."""
        added = {index: each.content for index, each in self.backend.get_added_tokens_decoder().items() if each.special}
        found = self.backend.encode_batch_fast([f"{each} {each}" for each in added.values()], add_special_tokens=False)
        return any(index in encoding.ids for index, encoding in zip(added, found))

    @cached_property
    def text_backend(self) -> Any:
        return self._changed((), hides=True) if self.spells_special_tokens else self.backend

    def _changed(self, ordinary: Collection[str], hides: bool) -> Any:
        """Copy the back end, with some special tokens made `ordinary`. If it `hides` the rest, they get aliases."""
        tree = json.loads(self.backend.to_str())
        names: dict[str, str] = {}
        for token in tree["added_tokens"]:
            token["special"] &= token["content"] not in ordinary
            if token["special"] and hides:
                token["content"] = names.setdefault(token["content"], alias_of(token["id"]))
                token["normalized"] = token["single_word"] = False
        model = tree["model"]
        if isinstance(model["vocab"], list):
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        else:
            model["vocab"] = {names.get(piece, piece): index for piece, index in model["vocab"].items()}
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        backend = tokenizers.Tokenizer.from_str(json.dumps(tree))
        backend.encode_special_tokens = True
        return backend

    def add_tokens(self, tokens: Sequence[str]) -> None:
        """Add special tokens, each with a row of its own. Those that it has already keep their ids."""
        _add_special(self.backend, tokens)
        self._length = max(self.backend.get_vocab().values()) + 1
        self._forget()
        ids = set(map(self.backend.token_to_id, tokens))
        config = self.model_config("config.json")
        changed = {"config.json": config | {"vocab_size": self._length}} if max(ids, default=0) >= self.size else {}
        generation = self.model_config("generation_config.json")
        if ids.intersection(suppressed := generation.get("suppress_tokens") or ()):  # rows that used to be spare
            changed["generation_config.json"] = generation | {"suppress_tokens": sorted(set(suppressed) - ids)}
        self.model_files = self.model_files | {name: json.dumps(each).encode() for name, each in changed.items()}
        self._forget()

    def _forget(self) -> None:
        for cached in ("size", "digest", "special_pattern", "_prompt_backend", "spells_special_tokens", "text_backend"):
            self.__dict__.pop(cached, None)

    def model_config(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.model_files.get(name, b"{}")))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"The model's {name} is not a JSON object: {error}. Fetch it again.") from None

    def encode(self, text: str) -> list[int]:
        return self.text_backend.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.text_backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a prompt, in which text that spells a special token is that token, as in transformers."""
        if self.settings.get("split_special_tokens"):
            return self.encode(text)
        return self._prompt_backend.encode(text, add_special_tokens=False).ids

    @cached_property
    def _prompt_backend(self) -> Any:
        return tokenizers.Tokenizer.from_str(self.backend.to_str())

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text = self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens)
        if self.settings.get("clean_up_tokenization_spaces"):
            for spaced in _CLOSED_UP:
                text = text.replace(spaced, spaced.strip())
        return text

    def adopt_model(self, files: Files) -> None:
        """Attach these model files from now on, or none, for weights that are trained from scratch."""
        self.model_files = files
        self._forget()

    def save(self, folder: Path, model_files: bool = True) -> None:
        """Save in Hugging Face's layout. The files of another tokenizer in `folder` are replaced or removed."""
        settings: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": self.eos,
            "bos_token": self.bos,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        if "tokenizer.model" in self.files:  # whoever reads that in place of tokenizer.json needs these
            settings["add_bos_token"] = self.bos is not None
            settings["added_tokens_decoder"] = {
                index: {key: getattr(token, key) for key in ("content", *FLAGS)}
                for index, token in sorted(self.backend.get_added_tokens_decoder().items())
            }
        stale = [*TOKENIZER_SETTINGS[2:], *TOKENIZER_EXTRAS, *(f"{BASE_MODEL}/{name}" for name in MODEL_FILES)]
        tokenizer_files.remove_files(folder, tokenizer_files.matching(folder, stale))
        tokenizer_files.write_files(folder, self.files)
        tokenizer_files.write_files(folder / BASE_MODEL, self.model_files if model_files else {})
        write_json(folder / "tokenizer_config.json", settings | self.settings)
        write_text(folder / "tokenizer.json", self.backend.to_str())


def alias_of(index: int) -> str:
    return f"<{ALIAS}{index}>"


def _add_special(backend: Any, tokens: Sequence[str]) -> None:
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    new = [token for token in tokens if token not in added]
    if ordinary := [token for token in new if backend.token_to_id(token) is not None]:
        raise InputError(f"tokenizer.add_tokens has {ordinary[0]!r}, which is an ordinary token already. Leave it out.")
    if new:
        backend.add_special_tokens(new)


def has_tokenizer(model: str) -> bool:
    """Return whether a model comes with a tokenizer. A local folder of weights may have none."""
    return not Path(model).is_dir() or any(Path(model, name, "tokenizer.json").exists() for name in ("", "tokenizer"))


def find_file(name: str | Path) -> Path:
    """Return the tokenizer.json of a folder, a run folder or a hub id, or the file `name` itself."""
    if (path := Path(name).expanduser()).is_file():
        return path
    folder = fetch(str(name), [*TOKENIZER_SETTINGS, *TOKENIZER_EXTRAS, *MODEL_FILES], "tokenizer")
    within = (folder / "tokenizer").is_dir() and not (folder / "tokenizer.json").exists()
    return (folder / "tokenizer" if within else folder) / "tokenizer.json"


def backend_of(name: str) -> Any:
    """Load a tokenizer for its vocabulary alone, so it need name no EOS."""
    return read_tokenizer(find_file(name)).backend


def read_model_files(folder: Path, strict: bool = False) -> Files:
    """Read the model's configs, card and licences from a Hugging Face folder or a saved tokenizer."""
    if (folder / BASE_MODEL).is_dir() and not (folder / "config.json").exists():
        folder /= BASE_MODEL
    return tokenizer_files.read_files(folder, MODEL_FILES, strict) if (folder / "config.json").exists() else {}


def load_tokenizer(
    name: str | Path, eos: str | None = None, bos: bool | str | None = None, added: Sequence[str] = ()
) -> Tokenizer:
    """Load the tokenizer of a folder, a run folder or a hub id, or a tokenizer.json."""
    path = find_file(name)
    read = read_tokenizer(path)
    backend = read.backend
    first = next(iter(read.before), None)
    last = next(reversed(read.after), None)
    usual = next((token for token in _USUAL_EOS if backend.token_to_id(token) is not None), None)
    eos = eos or _declared(path.parent, "eos", read) or last or usual
    _add_special(backend, added)  # here, since the EOS or the BOS may be among them
    if eos is None:
        raise InputError(f"The tokenizer {name} names no end-of-text token. Set tokenizer.eos to its text.")
    if bos is None and len(read.before) > 1:
        raise InputError(
            f"The tokenizer {name} begins each text with {' '.join(read.before)}, and Ostro can add only one token. "
            "Set tokenizer.bos to its text, or to false."
        )
    if bos is True:
        bos = first or _declared(path.parent, "bos", read)
        if bos is None:
            raise InputError(f"The tokenizer {name} names no BOS token. Set tokenizer.bos to its text.")
    tokenizer = Tokenizer(backend, eos, first if bos is None else bos or None)
    tokenizer.suffix = [backend.token_to_id(token) for token in read.after]
    tokenizer.settings = _kept_settings(read, keep_bos=bos is None)
    if path.name == "tokenizer.json":
        tokenizer.files = tokenizer_files.read_files(path.parent, TOKENIZER_EXTRAS)
        tokenizer.model_files = read_model_files(path.parent)
    return tokenizer


def _kept_settings(read: LoadedTokenizer, keep_bos: bool) -> dict[str, Any]:
    """Select the settings that still mean the same beside a tokenizer.json that is taken as it is written."""
    kept = {
        key: value
        for key, value in read.settings.items()
        if value and (key in _KEPT_SETTINGS or (key.endswith("_token") and isinstance(value, str)))
    }
    kept.pop("eos_token", None)
    if not keep_bos:
        kept.pop("bos_token", None)
    if isinstance(read.backend.model, models.BPE):  # transformers 5 never cleans up after one
        kept.pop("clean_up_tokenization_spaces", None)
    return kept


def _declared(folder: Path, kind: str, read: LoadedTokenizer) -> str | None:
    """Return the BOS or EOS that the tokenizer names, or else any file beside it."""
    if token := read.settings.get(f"{kind}_token"):
        return token
    for name in ("tokenizer_config.json", "special_tokens_map.json", "config.json"):
        settings = read_if_there(folder / name)
        token = settings.get(f"{kind}_token") or settings.get(f"{kind}_token_id")
        token = next(iter(token), None) if isinstance(token, list) else token
        token = token.get("content") if isinstance(token, dict) else token
        token = read.backend.id_to_token(token) if isinstance(token, int) and 0 <= token < 2**32 else token
        if isinstance(token, str) and read.backend.token_to_id(token) is not None:
            return token
    return None


def train_bpe(texts: Iterable[str], vocab_size: int, eos: str | None, bos: bool | str | None) -> Tokenizer:
    """Train a byte-level BPE like GPT-2's, which can spell any text."""
    eos = eos or END_OF_TEXT
    bos_text = "<|startoftext|>" if bos is True else bos or None
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(dict.fromkeys([eos, bos_text or eos])),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend, eos, bos_text)


def apply_changes(tokenizer: Tokenizer, section: TokenizerSection) -> None:
    """Apply a recipe's new tokens and chat template to the tokenizer that it starts from."""
    if section.add_tokens:
        tokenizer.add_tokens(section.add_tokens)
    if section.chat_template and (templates := named_templates(section)) != tokenizer.chat_templates:
        tokenizer.set_chat_templates(templates)
    if not tokenizer.model_files and not any("bos_token" in each for each in tokenizer.chat_templates.values()):
        tokenizer.settings.pop("bos_token", None)  # which is only named, and would never be trained


def extend_vocabulary(tokenizer: Tokenizer, model: str) -> None:
    """Check that a tokenizer has all the tokens of the model's own, and give any further ones rows."""
    theirs = backend_of(model).get_vocab()
    if not theirs.items() <= tokenizer.backend.get_vocab().items():
        raise InputError(f"The recipe's tokenizer is not the one of {model}. Set tokenizer=null to use the model's.")
    if further := [token for token in tokenizer.special_tokens if token not in theirs]:
        tokenizer.add_tokens(further)


def is_template_file(name: str) -> bool:
    path = Path(name).expanduser()
    return path.suffix.lower() in _TEMPLATE_SUFFIXES or (path.is_file() and path.suffix.lower() != ".json")


def named_templates(section: TokenizerSection) -> dict[str, str]:
    from ostro.data.chat.jinja import compiled  # so that only a run with a template imports Jinja

    name = section.template_location
    if name is None:
        templates = {"default": section.chat_template or ""}
    elif is_template_file(name):
        try:
            templates = {"default": Path(name).expanduser().read_text("utf-8-sig")}
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read tokenizer.chat_template as a UTF-8 file: {error}.") from None
    else:
        templates = load_tokenizer(Path(name).parent if name.endswith(".json") else name).chat_templates
    if not templates.get("default", "").strip():
        raise InputError(f"tokenizer.chat_template is {name}, which has no chat template.")
    compiled(templates["default"])
    return templates
