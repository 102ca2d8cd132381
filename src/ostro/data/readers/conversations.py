"""Reads a file's records as conversations, and tells whether that is what they are."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

from ostro.config.data import Source
from ostro.config.fields import is_plugin
from ostro.data.chat.conversations import (
    MESSAGE_FIELDS,
    Conversation,
    Message,
    Unusable,
    conversation_of,
    exchange_of,
    is_messages,
    is_unwanted,
    messages_of,
)
from ostro.data.chat.encoding import ChatEncoder
from ostro.data.chat.preferences import RecordEncoder
from ostro.data.formats import parsed
from ostro.data.readers import Reader
from ostro.data.readers.records import LABELS, METADATA, MISSING, USUAL, Document, listed, named, value_at
from ostro.data.sources import File
from ostro.errors import InputError

_EXTRAS = ("system", "tools", "documents", "chat_template_kwargs")
_SYNONYMS = {"system_prompt": "system", "system_message": "system", "functions": "tools"}
_ANSWERS = ("response", "completion", "answer", "output", "chosen")  # beside messages that end with a question
_CONTEXTS = ("context", "passage", "document", "instruction", "input", "image", "images", "videos", "audios")
_SIDES = ("chosen", "rejected")
PROMPTS = ("prompt", "question", "instruction", "input", "problem")
# A prompt's fields, of which the later may be absent, and the completion's.
_PAIRS = (
    (("prompt",), "completion"),
    (("prompt",), "response"),
    (("question",), "answer"),
    (("instruction", "input"), "output"),
    (("instruction", "context"), "response"),
)
Fields = tuple[list[str], str]  # the prompt's and the completion's; or none, and the one with the messages


class ChatReader(Reader):
    """Reads records as conversations. A document's `parts` are a `Rendered`, or with no encoder the `Conversation`."""

    takes_records = True

    def __init__(self, file: File, source: Source, encoder: ChatEncoder | None = None) -> None:
        super().__init__(file, source)
        self.encoder = encoder
        self._fields: Fields | None = None
        self._unseen_prompts = set(source.prompts)

    def __iter__(self) -> Iterator[Document]:
        yield from super().__iter__()
        if self._fields and self._unseen_prompts:  # a prompt's later fields may be absent, but not from every record
            raise InputError(
                f"No record of {self.file.name} has the field {min(self._unseen_prompts)!r}, which the source's "
                "`prompt` names. Correct the name, or leave it out."
            )

    @property
    def header_names(self) -> list[str]:
        asked = self.source.field or self.source.completion
        return [asked] if asked else [*MESSAGE_FIELDS, *(completion for _, completion in _PAIRS)]

    def choose_field(self, names: list[str], texts: list[str], place: str, sample: dict[str, Any]) -> NoReturn:
        asked = [self.source.field] if self.source.field else [*self.source.prompts, self.source.completion]
        wanted = f"there is no {' or no '.join(map(repr, asked))}" if any(asked) else "no field plainly holds a chat"
        raise InputError(
            f"{self.file.name}, {place}: {wanted}. The fields are {listed(names)}. Name a list of messages as the "
            "source's `field`, or name its `prompt` and `completion`."
        )

    def accept_row(self, number: int, names: list[str], row: list[str], column: int) -> list[Document]:
        if any("\0" in cell for cell in row):
            return self.accept(number, "\0", raw=True)  # which tells of the encoding
        cells = (
            parsed(cell) if is_messages(parsed(cell)) and re.search('"(content|value)"', cell) else cell for cell in row
        )
        return self.accept_object(number, dict(zip(names, cells)), "line")

    def accept_object(self, number: int, record: Any, unit: str) -> list[Document]:
        try:
            parts = self._document(record, f"{unit} {number}")
        except (Unusable, RecursionError) as error:
            self.reject(f"{unit} {number}", str(error))
            return []
        self.empty += parts is None
        return [] if parts is None else [Document(number, parts)]

    def _document(self, record: Any, place: str) -> Iterable[str] | None:
        """Return a record's parts, or None if it has no wanted answer."""
        record = {self.source.field or "messages": record} if isinstance(record, list) else record
        conversation = self._conversation(record, place)
        if self._is_unwanted(record) or not conversation.has_targets:
            return None
        if self.encoder is None:
            return conversation
        rendered = self.encoder.render(conversation, self.file.is_strict)
        self.remarks.update(rendered.remarks)
        self.ends.update(rendered.ends)
        self.inner.update(rendered.inner)
        return rendered

    def _is_unwanted(self, record: dict[str, Any]) -> bool:
        marks = self._kept(record) if self.file.is_strict else {}
        if str(marks.get("label")) == "0":
            raise Unusable("its `label` of 0 may be a class, or mean unwanted; write false, or list it in `ignore`")
        return is_unwanted(marks)

    def _kept(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if key not in self.source.ignore}

    def _extras(self, record: dict[str, Any], used: Collection[str]) -> dict[str, Any]:
        """Return the fields that reach the template, under transformers' names."""
        names = {name: name for name in _EXTRAS} | (_SYNONYMS if self.file.is_strict else {})
        found = ((ours, named(self._kept(record), name)) for name, ours in names.items())
        return {ours: record[key] for ours, key in found if key and key not in used and record[key]}

    def _finished(self, messages: list[Message], record: dict[str, Any], used: Collection[str]) -> Conversation:
        """Add what a record says beside its messages, and refuse it if any of that would be lost."""
        extras = self._extras(record, used)
        if not (self.file.is_strict and messages):
            return conversation_of(messages, extras)
        record = {key: value for key, value in self._kept(record).items() if key not in used}
        answers = (key for name in _ANSWERS if (key := named(record, name)) and record[key])
        if messages[-1]["role"] != "assistant" and (key := next(answers, None)):
            answer = [record[key]] if isinstance(record[key], dict) else record[key]
            messages += exchange_of({key: ""}, key, answer, self.source.ignore)[1:]
        if isinstance(mask := parsed(record.get("loss_mask")), list):
            if len(mask) != len(messages):
                raise Unusable(f"its `loss_mask` has {len(mask)} entries, for {len(messages)} messages")
            messages = [each if kept else each | {"weight": 0} for each, kept in zip(messages, mask)]
        conversation = conversation_of(messages, extras)
        _refuse_unread(record, extras.get("system"), list(conversation))
        return conversation

    def _conversation(self, record: Any, place: str) -> Conversation:
        if not isinstance(record, dict):
            raise Unusable(f"expected an object, and found a {type(record).__name__}")
        # Each record is asked, since one without Alpaca's `input` says nothing of the next.
        own = fields_in(self._kept(record), self.source)
        if (fields := own or self._fields) is None:
            self.choose_field(list(record), [], place, record)
        prompts, last = fields
        if self._fields is None or len(prompts) > len(self._fields[0]):
            self._fields = fields
            self.field = ", ".join([*prompts, last])
        values = {name: value_at(record, name) for name in (*prompts, last)}
        if absent := [name for name in (*prompts[:1], last) if values[name] is MISSING]:
            raise Unusable(f"no field {absent[0]!r} among {listed(record)}")
        if prompts and not own and (unread := _unread(self._kept(record), fields)):
            raise Unusable(f"it also has {listed(unread)}, so the source must name its `prompt` and `completion`")
        if not prompts:
            return self._finished(messages_of(values[last], f"the field {last!r}", self.source.ignore), record, values)
        asked = {name: values[name] for name in prompts if values[name] is not MISSING}
        self._unseen_prompts -= asked.keys()
        used = record.keys() - {*_EXTRAS, *_SYNONYMS} if self.source.completion else values  # the source has chosen
        return self._finished(exchange_of(asked, last, values[last], self.source.ignore), record, used)


class RecordReader(ChatReader):
    """Reads preference pairs, or prompts with any other fields."""

    encoder: RecordEncoder | None

    @property
    def header_names(self) -> list[str]:
        return ["chosen"] if self.source.chat == "pairs" else self.source.prompts or list(PROMPTS)

    def choose_field(self, names: list[str], texts: list[str], place: str, sample: dict[str, Any]) -> NoReturn:
        wanted = "`chosen` and `rejected`" if self.source.chat == "pairs" else "a `prompt`, or the source's `prompt`"
        raise InputError(
            f"{self.file.name}, {place}: train.objective reads {wanted}, and the fields are {listed(names)}. For a "
            "validation set of text or of conversations, set the source's `chat` to false or true."
        )

    def _document(self, record: Any, place: str) -> Iterable[str] | None:
        record = {"prompt": record} if isinstance(record, str | list) else record
        keys = list(record) if isinstance(record, dict) else []
        usual = [["prompt"]] + [list(prompts) for prompts, _ in _PAIRS] + [["input"], ["problem"]]
        usual.sort(key=lambda each: each != ["prompt"] and not all(named(keys, name) for name in each))
        names = self.source.prompts or next((each for each in usual if named(keys, each[0])), [])
        needed = [*names[:1], *_SIDES] if self.source.chat == "pairs" else names[:1] or ["prompt"]
        if absent := [name for name in needed if not keys or value_at(record, name) is MISSING]:
            if self.field is None:
                self.choose_field(keys, [], place, record)
            raise Unusable(f"no field {absent[0]!r} among {listed(keys)}")
        self.field = ", ".join(needed)
        values = (value_at(record, name) for name in names)
        asked = [value for n, value in enumerate(values) if value is not MISSING and (value or not n)]
        if asked[1:] and any(each is None or is_messages(each) for each in asked):
            raise Unusable(f"the prompt joins {listed(names)}, so each should be text")
        prompt = "\n\n".join(map(str, asked)) if asked[1:] else next(iter(asked), None)
        sides = [value_at(record, name) for name in _SIDES if name in needed]
        if sides and self._is_unwanted(record):  # a prompt's `label` is for its reward to read
            return None
        if self.encoder is None:
            return list(map(str, (prompt or "", *sides)))
        prompt, *sides = (
            messages_of(each, "an answer" if n else "the prompt", self.source.ignore) if is_messages(each) else each
            for n, each in enumerate((prompt, *sides))
        )
        if not self.source.prompts:
            texts = [each for each in (prompt, *sides) if isinstance(each, str)]
            texts += [
                text
                for each in (prompt, *sides)
                if isinstance(each, list) and is_messages(each)
                for text in Conversation(each)
            ]
            _refuse_unread({key: each for key, each in self._kept(record).items() if key not in names}, None, texts)
        extras = self._extras(record, ())
        return self.encoder.pair(prompt, sides, extras) if sides else self.encoder.prompt(prompt, extras)


def _refuse_unread(record: dict[str, Any], system: Any, texts: list[str]) -> None:
    beside = {"system": system} | {key: record[key] for name in _CONTEXTS if (key := named(record, name))}
    for key, value in beside.items():
        if value and not any(isinstance(value, str) and value.strip() in text for text in texts):
            raise Unusable(f"its {key!r} is in no message; put it in one, or list it in the source's `ignore`")


def fields_in(record: dict[str, Any], source: Source) -> Fields | None:
    """Return a record's conversation fields: those that the source names, or else the obvious ones."""
    if source.completion or source.field:
        last = source.completion or source.field or ""
        present = all(value_at(record, name) is not MISSING for name in (*source.prompts[:1], last))
        return (source.prompts, last) if present else None
    for name in MESSAGE_FIELDS:
        if (key := named(record, name)) and is_messages(parsed(record[key])):
            return [], key
    for prompts, completion in _PAIRS:
        keys = [named(record, name) for name in prompts]
        answer = named(record, completion)
        if keys[0] and answer and all(_is_a_side(record[key]) for key in (keys[0], answer)):
            fields = list(filter(None, keys)), answer
            return None if _unread(record, fields) else fields
    return None


def _is_a_side(value: Any) -> bool:
    return isinstance(value, str) or is_messages(value)


def _unread(record: dict[str, Any], fields: Fields) -> list[str]:
    """List a record's other text fields. One, such as a passage or the choices, may be what the prompt asks about."""
    others = {key: value for key, value in record.items() if key not in (*fields[0], fields[1]) and key.strip()}
    return [
        key
        for key, value in others.items()
        if value
        and isinstance(value, str | list | dict)
        and key.strip().lower() not in (*_EXTRAS, *_SYNONYMS, "meta", "metadata", "idx", "index")
        and not (METADATA.fullmatch(key.strip()) or LABELS.fullmatch(key.strip()))
    ]


class _RawReader(ChatReader):
    """Gives each record as it is, in place of a document's parts."""

    def accept_object(self, number: int, record: Any, unit: str) -> list[Document]:
        return [Document(number, record)]


def reader_of(file: File, source: Source, encoder: ChatEncoder | None = None) -> Reader:
    kind = RecordReader if source.by_record else ChatReader
    return kind(file, source, encoder) if source.chat else Reader(file, source)


def with_kind(source: Source, files: list[File]) -> Source:
    """Return the source as the resolved recipe has it: with `chat: true` if it holds conversations."""
    if source.by_record:
        return source
    if source.prompt and not source.completion:
        raise InputError(f"The source {source.location} should have `prompt` and `completion` together.")
    return source.model_copy(update={"chat": True}) if _holds_conversations(files, source) else source


def _holds_conversations(files: list[File], source: Source) -> bool:
    """Detect conversations by the first record. A usual text field wins, and a plug-in's reader is not asked."""
    if source.chat is not None or source.completion:
        return source.chat is not False
    if not isinstance(record := _first_record(files, source), dict):
        return is_messages(record)
    record = {key: value for key, value in record.items() if key not in source.ignore}
    if source.field:
        return is_messages(parsed(value_at(record, source.field)))
    text = next((key for name in USUAL if (key := named(record, name))), None)
    if not text and all(named(record, name) for name in _SIDES):
        raise InputError(
            f"{source.location} holds preference pairs. Set train.objective=dpo, or to train on the chosen answers "
            "alone name them as the source's `field`, or as its `completion` with a `prompt`."
        )
    fields = fields_in({key: value for key, value in record.items() if key != text}, source)
    if text and fields and files[0].is_strict:
        raise InputError(
            f"{source.location} has both a text in {text!r} and a conversation in {fields[1]!r}. Set the source's "
            "`chat` to true for the conversations, or to false for the text."
        )
    return not text and fields is not None


def _first_record(files: list[File], source: Source) -> Any:
    for file in files[:3]:
        if not (file.format in ("text", "tokens") or file.lenient or is_plugin("reader", file.format)):
            with suppress(InputError):  # which the reader of text will tell
                for _, record in _RawReader(file, source):
                    return record
    return None
