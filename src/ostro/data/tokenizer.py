"""A tokenizer with its BOS and EOS settled, read from and written as a Hugging Face folder."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from ostro.errors import InputError
from ostro.files import read_json, write_json, write_text
from ostro.hub import fetch

DEFAULT = "openai-community/gpt2"
END_OF_TEXT = "<|endoftext|>"
_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json"]
_USUAL_EOS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")


class Tokenizer:
    """Text that spells a special token stays text. Only Ostro adds BOS and EOS."""

    def __init__(self, backend: Any, eos: str, bos: str | None = None) -> None:
        for key, token in (("eos", eos), ("bos", bos)):
            if token is not None and backend.token_to_id(token) is None:
                raise InputError(f"tokenizer.{key} is {token!r}, which is not in the tokenizer's vocabulary.")
        self.backend, self.eos, self.bos = backend, eos, bos
        self.eos_id: int = backend.token_to_id(eos)
        self.bos_id: int | None = None if bos is None else backend.token_to_id(bos)
        self.size: int = max(backend.get_vocab().values()) + 1
        backend.add_special_tokens([eos, bos or eos])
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

    @property
    def prefix(self) -> list[int]:
        """What every document begins with."""
        return [] if self.bos_id is None else [self.bos_id]

    @property
    def start_id(self) -> int:
        """The token that the model saw just before each document's text."""
        return self.eos_id if self.bos_id is None else self.bos_id

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.eos_id} {self.bos_id} {self.backend.to_str()}".encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=False)

    def save(self, folder: Path) -> None:
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": self.eos,
            "bos_token": self.bos,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        write_json(folder / "tokenizer_config.json", settings)
        write_text(folder / "tokenizer.json", self.backend.to_str())


def has_tokenizer(model: str) -> bool:
    """A local folder of weights may have none."""
    return not Path(model).is_dir() or any(Path(model, name, _FILES[0]).exists() for name in ("", "tokenizer"))


def load_tokenizer(name: str | Path, eos: str | None = None, bos: bool | str | None = None) -> Tokenizer:
    """From a tokenizer.json, a folder, a run folder or a hub id."""
    path = Path(name).expanduser()
    if not path.is_file():
        folder = fetch(str(name), _FILES, "tokenizer")
        path = (folder / "tokenizer" if (folder / "tokenizer").is_dir() else folder) / "tokenizer.json"
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises plain `Exception`
        raise InputError(
            f"Cannot read a tokenizer from {path}: {error}. Ostro needs a tokenizer.json; transformers "
            "writes one with AutoTokenizer.from_pretrained(...).save_pretrained(...)."
        ) from None
    backend.no_padding()
    probe = backend.encode("a", add_special_tokens=True)
    added = [token if special else None for token, special in zip(probe.tokens, probe.special_tokens_mask)]
    first, last = (added[0], added[-1]) if added else (None, None)
    usual = next((token for token in _USUAL_EOS if backend.token_to_id(token) is not None), None)
    eos = eos or _declared(path.parent, "eos", backend) or last or usual
    if eos is None:
        raise InputError(f"The tokenizer {name} names no end-of-text token. Set tokenizer.eos to its text.")
    if bos is True:
        bos = first or _declared(path.parent, "bos", backend)
        if bos is None:
            raise InputError(f"The tokenizer {name} names no BOS token. Set tokenizer.bos to its text.")
    return Tokenizer(backend, eos, first if bos is None else bos or None)


def _declared(folder: Path, kind: str, backend: Any) -> str | None:
    """The BOS or EOS that the files beside a tokenizer.json name."""
    for name in _FILES[1:]:
        settings = read_json(folder / name) if (folder / name).is_file() else {}
        token = settings.get(f"{kind}_token") or settings.get(f"{kind}_token_id")
        token = token[0] if isinstance(token, list) else token
        token = token.get("content") if isinstance(token, dict) else token
        token = backend.id_to_token(token) if isinstance(token, int) and token >= 0 else token
        if isinstance(token, str) and backend.token_to_id(token) is not None:
            return token
    return None


def train_bpe(texts: Iterable[str], vocab_size: int, eos: str | None, bos: bool | str | None) -> Tokenizer:
    """A byte-level BPE like GPT-2's, which can spell any text."""
    eos, bos_text = eos or END_OF_TEXT, "<|startoftext|>" if bos is True else bos or None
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
