"""The recipe's `tokenizer` and `data` sections."""

import datetime
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from ostro.config.fields import (
    Amount,
    BelowOne,
    Choice,
    Count,
    Natural,
    OneOf,
    Place,
    Section,
    Stages,
    Trait,
    named,
    shorthand,
)
from ostro.urls import bare

IGNORED = -100  # the target at a position that is not scored, as batches write it and the loss reads it


def _or_empty(value: Any) -> Any:
    return {"path": None} if value is None else value


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list) else [value]


Texts = Annotated[list[str], BeforeValidator(_as_list, json_schema_input_type=str | list[str] | None)]


class TokenizerTraining(Section):
    vocab_size: Annotated[Count, Field(gt=256)] = 4096
    """Tokens to learn, the 256 bytes and the end-of-text token included."""
    max_characters: Count = 200_000_000
    """Learn from at most this much text, taken evenly from the training files."""


class TokenizerSection(Section):
    path: Annotated[Place | None, OneOf("origin")] = None
    """A hub id, a folder or a tokenizer.json. Default: that of `model.from`, or else GPT-2's."""
    train: Annotated[TokenizerTraining | None, OneOf("origin"), Trait.EVERYDAY] = None
    """Train a byte-level BPE tokenizer on the training data instead."""
    eos: str | None = None
    """The token that ends every document. Default: the tokenizer's own."""
    bos: bool | str | None = Field(None, union_mode="left_to_right")
    """A token that begins every document: its text, true or false. Default: as the tokenizer does."""
    add_tokens: Texts = []
    """New special tokens. The vocabulary of an imported model or of a fork grows to hold them."""
    chat_template: Annotated[Place | None, Trait.ANEW_IN_A_FORK] = None
    """A Jinja file, Jinja itself, or a model whose template to take. Default: the tokenizer's own."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.path and self.train:
            raise ValueError("should have `path` or `train`, not both")
        if len(set(self.add_tokens)) < len(self.add_tokens) or not all(map(str.strip, self.add_tokens)):
            raise ValueError("has a token in `add_tokens` that is blank, or is listed twice")
        return self

    @property
    def template_location(self) -> str | None:
        """`chat_template`, unless it is Jinja itself."""
        is_inline = any(sign in (self.chat_template or "") for sign in ("{%", "{{"))
        return None if is_inline else self.chat_template

    def without_template(self) -> "TokenizerSection":
        return self.model_copy(update={"chat_template": None})


TokenizerOrPath = Annotated[
    TokenizerSection,
    *shorthand("path", str | TokenizerSection),
    BeforeValidator(_or_empty, json_schema_input_type=str | TokenizerSection | None),
]


GLOB_SIGNS = "*?["


def default_name(location: str) -> str:
    """Name a source after the last part of its path that is no pattern."""
    parts = PurePosixPath(bare(location).removeprefix("builtin:")).parts
    plain = [part for part in parts if not any(sign in part for sign in GLOB_SIGNS)]
    return (plain[-1].partition(".")[0] if plain else "") or "data"


class Source(Section):
    path: Annotated[Place | None, Trait.NO_BITS, OneOf("origin"), Trait.EVERYDAY] = None
    """A file, a folder, a glob, an fsspec URL, or `builtin:python-stdlib`."""
    dataset: Annotated[Place | None, OneOf("origin"), Trait.EVERYDAY] = None
    """A Hugging Face data set, in place of `path`."""
    config: str | None = None
    """The data set's configuration."""
    split: str | None = None
    """Which split of a data set, a folder or a glob to read; `all` takes every file. Default: as its use suggests."""
    revision: Annotated[str | None, Trait.NO_BITS] = None
    """The data set's branch, tag or commit on the hub. The resolved recipe has the commit."""
    name: Annotated[Place | None, Trait.NO_BITS] = None
    """What logs and metrics call this source. Default: taken from its path."""
    weight: Annotated[Amount | Stages[Amount] | None, Trait.EVERYDAY] = None
    """Mixture weight: relative share of the sequences, or `[[weight, until_step], ...]`. Default: by size."""
    format: Annotated[Choice, *named("reader")] | None = None
    """`text`, `jsonl`, `json`, `csv`, `tsv`, `parquet`, `arrow`, `tokens` or a plug-in's. Default: by extension."""
    dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None
    """The type of the ids in token files that have no header, such as nanoGPT's and OLMo's."""
    field: Annotated[str | None, Trait.EVERYDAY] = None
    """The field or column that holds the text, or the list of messages. Default: the obvious one."""
    chat: Literal["pairs", "prompts"] | bool | None = None
    """Whether the records are conversations, for supervised tuning (SFT). Default: by the first, or the objective."""
    prompt: str | list[str] | None = None
    """Conversations: the field that holds the user's turn, or several, which are joined by blank lines."""
    completion: str | None = None
    """Conversations: the field that holds the assistant's turn, with `prompt`."""
    template_options: dict[str, JsonValue] | None = None
    """Conversations: variables for the chat template, such as `enable_thinking`."""
    ignore: Texts = []
    """Conversations: fields of a record or of a message to leave out, such as `tools` or `reasoning_content`."""
    special_tokens: bool | list[str] | None = Field(None, union_mode="left_to_right")
    """Read special tokens in the text as such: all, or those listed. Default: they stay text."""
    split_by: Literal["file", "paragraph", "line"] = "file"
    """What one document is in a text file. Paragraphs are parted by blank lines."""
    quoted: bool | None = None
    """Whether quotes in a CSV or TSV file enclose cells. Default: they do, unless that looks wrong."""
    encoding: str | None = None
    """The files' encoding. Default: by byte-order mark, or else UTF-8."""
    on_error: Literal["stop", "skip"] = "stop"
    """Stop at a broken record, or if over 1% of the conversations are too long; or skip and count them."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if bool(self.path) == bool(self.dataset):
            raise ValueError("should have either `path` or `dataset`")
        if self.path and (self.config or self.revision):
            raise ValueError("has `config` or `revision`, which go with `dataset`")
        if self.dtype and (self.dataset or self.format not in (None, "tokens")):
            raise ValueError("has `dtype`, which goes with token files")
        if (self.completion and not self.prompt) or (self.prompt and self.field):
            raise ValueError("should have `prompt` and `completion` together, and then no `field`")
        if self.chat is False and (self.prompt or self.template_options):
            raise ValueError("has `prompt` or `template_options`, which have no effect with `chat: false`")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"has the unknown encoding {self.encoding!r}; try cp1252 or utf-16") from None
        return self

    @property
    def label(self) -> str:
        return self.name or default_name(self.location)

    @property
    def prompts(self) -> list[str]:
        return _as_list(self.prompt)

    @property
    def by_record(self) -> bool:
        """True for preference pairs and for prompts, of which a sequence holds one."""
        return isinstance(self.chat, str)

    @property
    def location(self) -> str:
        return self.path or self.dataset or ""


Sources = Annotated[
    list[Annotated[Source, *shorthand("path", str | Source)]],
    BeforeValidator(_as_list, json_schema_input_type=str | Source | list[str | Source] | None),
]


class Excluded(Section):
    file: Place
    """A training file: its path, or enough of the end of it to tell it from the others."""
    record: Count | Annotated[list[Count], Field(min_length=1)] | Literal["all"]
    """The document's record, as `ostro trace` and `ostro batch` give it; or a list of them, or `all`."""


class DataSection(Section):
    train: Annotated[Sources, Trait.DECIDES_KERNELS, Trait.EVERYDAY] = []
    """The training text: a path, a source, or a list of them."""
    validation: Annotated[Sources, Trait.NO_BITS, OneOf("validation", yields=False), Trait.EVERYDAY] = []
    """Validation sets, each scored on its own. Default: documents held out of the training text."""
    validation_fraction: Annotated[BelowOne, Trait.NO_BITS, OneOf("validation")] = 0.01
    """Share of the documents that is held out when `validation` is not given."""
    seq_len: Annotated[Natural, Trait.DECIDES_KERNELS, Trait.EVERYDAY] = 0
    """Sequence length, in tokens. 0 is 1024, or the model's context if that is shorter."""
    mask_documents: Annotated[bool, Trait.DECIDES_KERNELS] = False
    """Document masking: attention stays within a document, and positions restart. Packed chats always have it."""
    pack: Annotated[Literal["stream", "documents"] | None, Trait.DECIDES_KERNELS] = None
    """Sequence packing: cut from a `stream`, or fill with whole `documents`. Default: the latter for chat."""
    chat_date: datetime.date | None = None
    """Today's date, for a chat template that asks. Default: the day that the run begins, which is then kept."""
    exclude: list[Excluded] = []
    """Documents to take out of the loss. Every token stays where it was in the batches."""
    seed: Natural | None = None
    """Decides how the data is shuffled. Default: `seed`."""

    @model_validator(mode="after")
    def _sources_agree(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("should give a `weight` to every training source, or to none")
        if any(source.weight is not None for source in self.validation):
            raise ValueError("gives a `weight` to a validation set, where it would have no effect")
        self.refuse_unused(
            "validation_fraction", bool(self.validation and self.validation_fraction), "`validation: []`"
        )
        for sources in (self.train, self.validation):
            names = [source.name for source in sources if source.name]
            if len(set(names)) < len(names):
                raise ValueError("gives two sources the same `name`")
        return self

    def packs(self, chat: object) -> bool:
        """Return whether conversations, or else texts, are packed as whole documents."""
        return self.pack == "documents" if self.pack and not isinstance(chat, str) else bool(chat)

    @property
    def has_document_masks(self) -> bool:
        """True if the training batches mark where documents start."""
        return self.mask_documents or any(self.packs(source.chat) and not source.by_record for source in self.train)
