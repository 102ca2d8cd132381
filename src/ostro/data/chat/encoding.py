"""Renders and tokenizes conversations, with the loss mask of their assistant turns."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise, product
from operator import itemgetter
from typing import Any

from ostro.data.chat.conversations import LITERAL, MARK, Conversation, Message, Unusable
from ostro.data.chat.targets import MARKS, Render, Span, Turns, by_marks
from ostro.data.chat.template import ChatTemplate
from ostro.data.chat.wholeness import check_whole
from ostro.data.formats import parsed
from ostro.data.pieces import MARGIN, in_batches, pieces
from ostro.data.tokenizer import CHAT, Tokenizer, alias_of
from ostro.errors import InputError
from ostro.files import digest

_AS_CONTENT = "The chat template does not write tool calls, so each is written as JSON in the assistant's content"
Encoded = tuple[list[int], bytearray]  # the ids, and a byte for each: 1 if any of its text is a target
_CHARACTERS_AT_ONCE = 2**19  # which bounds the memory


@dataclass(frozen=True)
class Rendered:
    text: str  # for `ChatEncoder.encode_batch`
    targets: list[Span]  # in the text
    key: str = ""  # decides whether it is held out, whatever the template adds
    remarks: Collection[str] = ()  # on what the template could not do with it
    has_aliases: bool = False
    ends: Collection[str] = ()  # the control tokens at the end of its trained turns
    inner: Collection[str] = ()  # and those that more of a turn's text follows
    encoded: Encoded | None = None  # if its reader has tokenized it

    def __iter__(self) -> Iterator[str]:
        yield self.text


class ChatEncoder:
    """Turns a conversation into its tokens and their loss mask.

    Control tokens come from the template alone. Where a message spells one, the template's own are renamed before the
    text is tokenized, to aliases that a copy of the tokenizer knows in their place.
    """

    def __init__(self, template: ChatTemplate, special: Collection[str] = ()) -> None:
        """`special` are the tokens that are read as such in messages too."""
        self.template, self.tokenizer, self.special = template, template.tokenizer, special
        self._controls = re.compile(f"(?<!{LITERAL})(?:{self.tokenizer.special_pattern.pattern})")  # the template's own

    @classmethod
    def as_trained(cls, tokenizer: Tokenizer) -> "ChatEncoder":
        """Return an encoder with the date, the options and the special tokens that a model was trained with."""
        kept = tokenizer.settings.get(CHAT, {})
        day = date.fromisoformat(kept["date"]) if kept.get("date") else None
        return cls(ChatTemplate(tokenizer, day, kept.get("options")), kept.get("special", ()))

    @property
    def digest(self) -> str:
        return digest([self.template.digest, sorted(self.special)])

    def render(self, conversation: Conversation, is_strict: bool = True) -> Rendered:
        """Render a conversation with its targets. Unless it `is_strict`, the template may leave parts of it out."""
        messages, text, remarks, render = self._fitted(conversation, False, is_strict)
        controls, has_marks = self._controls, self.template.has_marks(conversation.variables)
        text, spans = by_marks(messages, text) if has_marks else Turns(messages, render, controls).find(text)
        ends, inner = set(), set()
        for turn in (text[start:stop].rstrip() for start, stop in spans):
            written = len(controls.sub(lambda each: " " * len(each[0]), turn).rstrip())
            inner |= set(controls.findall(turn, 0, written))
            ends |= set(controls.findall(turn, written)[-1:])
        return replace(
            self._rendered(text, spans), key="\n".join(conversation), remarks=remarks, ends=ends, inner=inner
        )

    def encode_prompt(self, conversation: Conversation, answered: bool = False) -> list[int]:
        """Tokenize a conversation up to where the assistant's next turn begins, or as it is if it is `answered`."""
        _, text, _, _ = self._fitted(conversation, not answered, is_strict=True)
        return self.encode_batch([self._rendered(MARKS.sub("", text), [])])[0][0]

    def encode_batch(self, batch: list[Rendered]) -> list[Encoded]:
        found = [each.encoded or ([], bytearray()) for each in batch]
        for has_aliases in {each.has_aliases for each in batch if not each.encoded}:
            reader = self._aliased if has_aliases else self._plain
            jobs = []
            for own, each in zip(found, batch):
                if each.has_aliases == has_aliases and not each.encoded:
                    start = 0
                    for text, drop in pieces([each.text], reader):
                        jobs.append((text, drop, start, each.targets, own))
                        start += len(text) - MARGIN
            for some in in_batches(jobs, itemgetter(0), _CHARACTERS_AT_ONCE):
                encodings = reader.text_backend.encode_batch([job[0] for job in some], add_special_tokens=False)
                for job, encoding in zip(some, encodings):
                    _extend(encoding, *job)
        return found

    def _fitted(
        self, conversation: Conversation, prompt: bool, is_strict: bool
    ) -> tuple[list[Message], str, list[str], Render]:
        """Find the first form of the messages that the template writes whole. The first is transformers' own."""
        messages, variables = _map_strings(self._marked, [conversation.messages, conversation.variables])
        for key in ("tools", "documents"):
            if is_strict and key in variables and not self.template.reads(key, variables):
                raise Unusable(
                    f"the chat template does not write `{key}`; take another, or list that in the source's `ignore`"
                )
        failures, tried = [], []
        forms: list[Callable[[Message], Message]] = [dict, _other_arguments, _calls_as_content]
        results: list[Callable[[Message], Message]] = [dict, _result_as_text]
        for calls, result, as_parts in product(forms, results, (False, True)):
            shaped = [calls(result(each)) for each in messages]
            if (shaped, as_parts) in tried:
                continue
            tried.append((shaped, as_parts))
            render = partial(self._render, as_parts, variables)
            try:
                text = render(shaped, prompt)
                if as_parts and "{'type': 'text', 'text': " in text:  # the template has printed the list
                    continue
                remarks = check_whole(shaped, partial(render, prompt=prompt), is_strict)
            except Unusable as error:
                failures.append(error)
                continue
            remarks += [_AS_CONTENT] * (calls is _calls_as_content)
            plain = _map_strings(_unmarked, [variables, shaped])
            if plain != [variables, shaped] and _unmarked(text) != self._render(as_parts, plain[0], plain[1], prompt):
                raise Unusable(
                    "the chat template acts on a special token that a message spells, so that token cannot stay text; "
                    "list it in the source's `special_tokens`"
                )
            return shaped, text, remarks, render
        raise failures[0]

    def _render(self, as_parts: bool, variables: dict[str, Any], messages: list[Message], prompt: bool) -> str:
        return self.template.render(list(map(_as_parts, messages)) if as_parts else messages, variables, prompt)

    def _marked(self, text: str) -> str:
        """Put a marker before each special token that is to stay text."""
        if MARK in text:
            raise Unusable(f"it has the number {MARK}, which Ostro keeps for finding the targets")
        return self.tokenizer.special_pattern.sub(lambda each: LITERAL * (each[0] not in self.special) + each[0], text)

    def _rendered(self, text: str, spans: list[Span]) -> Rendered:
        controls, has_aliases = self._controls, LITERAL in text
        ids = {token: self.tokenizer.backend.token_to_id(token) for token in controls.findall(text)}
        if lacking := [token for token, index in ids.items() if index >= self.tokenizer.size]:
            raise InputError(f"The model has no row for the token {lacking[0]!r}. Add it to tokenizer.add_tokens.")
        parts = [text[start:stop] for start, stop in pairwise([0, *chain(*spans), len(text)])]
        if has_aliases:
            parts = [_unmarked(controls.sub(lambda each: alias_of(ids[each[0]]), part)) for part in parts]
        edges = list(accumulate(map(len, parts)))
        targets = [(start, stop) for start, stop in zip(edges[::2], edges[1::2]) if start < stop]
        return Rendered("".join(parts), targets, has_aliases=has_aliases)

    @cached_property
    def _plain(self) -> Tokenizer:
        return self.tokenizer.reading_prompts()

    @cached_property
    def _aliased(self) -> Tokenizer:
        return self.tokenizer.reading_aliases()


def template_ends(encoder: ChatEncoder) -> set[int]:
    """Return the tokens with which a chat template ends plain answers."""
    exchange = [{"role": role, "content": "Why?"} for role in ("user", "assistant")]
    with suppress(Unusable, InputError):
        return set(map(encoder.tokenizer.backend.token_to_id, encoder.render(Conversation(exchange)).ends))
    return set()


def _extend(encoding: Any, text: str, drop: int, start: int, targets: list[Span], found: Encoded) -> None:
    """Add the tokens of a piece of a text, which begins at `start`."""
    offsets, mask = encoding.offsets, bytearray(len(encoding))
    stops, starts = itemgetter(1), itemgetter(0)
    within = slice(bisect_right(targets, start, key=stops), bisect_left(targets, start + len(text), key=starts))
    for low, high in targets[within]:
        first, last = bisect_right(offsets, low - start, key=stops), bisect_left(offsets, high - start, key=starts)
        mask[first:last] = b"\1" * (last - first)
    found[0].extend(encoding.ids[drop:])
    found[1].extend(mask[drop:])


def _other_arguments(message: Message) -> Message:
    """Turn the arguments of calls from JSON text into objects, or the other way round."""

    def turned(value: Any) -> Any:
        return parsed(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    calls = [
        each | {"function": each["function"] | {"arguments": turned(each["function"]["arguments"])}}
        for each in message.get("tool_calls", ())
    ]
    return message | ({"tool_calls": calls} if calls else {})


def _result_as_text(message: Message) -> Message:
    content = message["content"]
    return message if isinstance(content, str) else message | {"content": json.dumps(content, ensure_ascii=False)}


def _calls_as_content(message: Message) -> Message:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [json.dumps(each | {"arguments": parsed(each["arguments"])}, ensure_ascii=False) for each in functions]
    rest = {key: value for key, value in _result_as_text(message).items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [rest["content"], *calls]))}


def _as_parts(message: Message) -> Message:
    reasoning = message.get("reasoning_content")
    thinking = [{"type": "thinking", "thinking": reasoning}] if reasoning else []
    return message | {"content": [*thinking, {"type": "text", "text": message["content"]}]}


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Apply `change` to every string in a value. What JSON has no type for, such as a date, becomes a string too."""
    if isinstance(value, dict):
        return {_map_strings(change, key): _map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(change, item) for item in value]
    return value if value is None or isinstance(value, int | float) else change(str(value))


def _unmarked(text: str) -> str:
    return text.replace(LITERAL, "")
