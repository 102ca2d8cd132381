"""Tokenizes conversations, with the loss mask of their assistant turns."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import tokenizers

from ostro.data.chat.conversations import (
    ALIAS,
    CLOSE,
    LITERAL,
    MARK,
    OPEN,
    SENTINEL,
    Conversation,
    Message,
    Unusable,
    is_trained,
)
from ostro.data.chat.template import ChatTemplate
from ostro.errors import InputError
from ostro.files import digest

_ADVICE = "enclose the targets in {% generation %} and {% endgeneration %}, in a tokenizer.chat_template"

_AS_CONTENT = "The chat template does not write tool calls, so each is written as JSON in the assistant's content"
_NO_REASONING = "The chat template does not write a message's `reasoning_content`, so it is left out"


@dataclass(frozen=True)
class Rendered:
    text: str  # for `ChatEncoder.encode_batch`
    targets: list[tuple[int, int]]  # the start and the end of each span of them, in the text
    conversation: Conversation
    remarks: list[str]  # on what the template could not do with it
    encoded: tuple[list[int], bytearray] | None = None  # if its reader has tokenized it

    def __iter__(self) -> Iterator[str]:
        yield self.text


class ChatEncoder:
    """Turns a conversation into its tokens and their loss mask.

    Control tokens come from the template alone. So that a message which spells one stays text, the template's own are
    renamed before the text is tokenized, to aliases that a copy of the tokenizer knows.
    """

    def __init__(self, template: ChatTemplate, special: Collection[str] = ()) -> None:
        """`special` are the tokens that are read as such in messages too."""
        self.template = template
        self.tokenizer = template.tokenizer
        self.special = special
        self._writes_calls: dict[bool, bool] = {}  # with tools and without, which may choose the template

    @property
    def digest(self) -> str:
        return digest([self.template.digest, sorted(self.special)])

    def render(self, conversation: Conversation) -> Rendered:
        chat, remarks = self._prepared(conversation)
        if self.template.end_of_turn is None and not self.template.has_marks(chat.variables):
            raise InputError(
                "The chat template ends the assistant's turns with no special token, so a model could not learn to "
                "stop. If it has such a token, add it to tokenizer.add_tokens; or write {{ eos_token }} after each."
            )
        parts = rendered_parts(self.template, chat)
        self._refuse_misled_template(chat, "".join(parts))
        parts = list(map(self._with_aliases, parts))
        edges = list(accumulate(map(len, parts)))
        targets = [(start, stop) for start, stop in zip(edges[::2], edges[1::2]) if start < stop]
        return Rendered("".join(parts), targets, conversation, remarks)

    def encode_batch(self, batch: list[Rendered]) -> list[tuple[list[int], bytearray]]:
        """Tokenize rendered conversations.

        Return each one's ids, and a byte for each id: 1 if any of its text is a target.
        """
        backend, real_ids = self._aliased
        encoded = []
        for rendered, encoding in zip(batch, backend.encode_batch([each.text for each in batch], False, False)):
            ids, offsets = encoding.ids, encoding.offsets
            mask = bytearray(len(ids))
            for start, stop in rendered.targets:
                first = bisect_right(offsets, start, key=itemgetter(1))
                last = bisect_left(offsets, stop, key=itemgetter(0))
                mask[first:last] = b"\1" * (last - first)
            encoded.append(([real_ids.get(each, each) for each in ids], mask))
        return encoded

    def encode_prompt(self, conversation: Conversation, answered: bool = False) -> list[int]:
        """Tokenize a conversation up to where the assistant's next turn begins, or as it is if it is `answered`."""
        chat, _ = self._prepared(conversation)
        text = self._with_aliases(self.template.render_plain(chat.messages, chat.variables, prompt=not answered))
        return self.encode_batch([Rendered(text, [], conversation, [])])[0][0]

    def _prepared(self, chat: Conversation) -> tuple[Conversation, list[str]]:
        """Return the conversation as the template is to see it, and remarks on what the template cannot do with it."""
        chat = Conversation(*_map_strings(self._marked, [chat.messages, chat.variables]))
        remarks = [
            f"The chat template has no place for `{name}`, so they are left out"
            for name in ("tools", "documents")
            if name in chat.variables and not self.template.reads(name, chat.variables)
        ]
        if any(message.get("reasoning_content") for message in chat.messages) and not self.template.writes_reasoning:
            remarks.append(_NO_REASONING)
        if any(message.get("tool_calls") for message in chat.messages):
            if (has_tools := "tools" in chat.variables) not in self._writes_calls:
                self._writes_calls[has_tools] = self.template.writes_tool_calls(has_tools)
            if not self._writes_calls[has_tools]:
                return replace(chat, messages=list(map(_calls_as_content, chat.messages))), [*remarks, _AS_CONTENT]
        return chat, remarks

    def _marked(self, text: str) -> str:
        """Put a marker before each special token that is to stay text, or that could pass for the end of a turn."""
        if MARK in text:
            raise Unusable(f"it has the number {MARK}, which Ostro keeps for finding the targets")

        def marked(match: re.Match[str]) -> str:
            is_control = match[0] in self.special and match[0] != self.template.end_of_turn
            return match[0] if is_control else LITERAL + match[0]

        return self.tokenizer.special_pattern.sub(marked, text)

    def _refuse_misled_template(self, chat: Conversation, text: str) -> None:
        """Refuse a conversation whose markers change what the template writes.

        A template that looks for a token in a message, as many do for </think>, may stumble on its marker.
        """
        unmarked = Conversation(*_map_strings(_unmarked, [chat.messages, chat.variables]))
        if unmarked != chat and _unmarked(text) != self.template.render_plain(unmarked.messages, unmarked.variables):
            raise Unusable(
                "the chat template acts on a special token that a message spells, so that token cannot stay text; "
                "list it in the source's `special_tokens`"
            )

    def _with_aliases(self, text: str) -> str:
        return _unmarked(self.tokenizer.special_pattern.sub(self._alias, text))

    def _alias(self, match: re.Match[str]) -> str:
        token = match[0]
        if match.string.endswith(LITERAL, 0, match.start()) and token not in self.special:
            return token
        if (index := self.tokenizer.backend.token_to_id(token)) >= self.tokenizer.size:
            raise InputError(f"The model has no row for the token {token!r}. Add it to tokenizer.add_tokens.")
        return _alias_of(index)

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows the aliases, and the ids that theirs stand for."""
        backend = tokenizers.Tokenizer.from_str(self.tokenizer.backend.to_str())
        backend.encode_special_tokens = True
        specials = {index: each for index, each in backend.get_added_tokens_decoder().items() if each.special}
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    _alias_of(index), lstrip=each.lstrip, rstrip=each.rstrip, normalized=each.normalized
                )
                for index, each in specials.items()
            ]
        )
        aliases = {each.content: index for index, each in backend.get_added_tokens_decoder().items()}
        return backend, {aliases[_alias_of(index)]: index for index in specials}


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Apply `change` to every string in a value. What JSON has no type for, such as a date, becomes a string too."""
    if isinstance(value, dict):
        return {_map_strings(change, key): _map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(change, item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    return change(str(value))


def _unmarked(text: str) -> str:
    return text.replace(LITERAL, "")


def _alias_of(index: int) -> str:
    return f"<{ALIAS}{index}>"


def _calls_as_content(message: Message) -> Message:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def rendered_parts(template: ChatTemplate, chat: Conversation) -> list[str]:
    """Render a conversation, cut so that every second part, from the second on, is targets.

    Targets are found for certain or not at all. An end-of-turn token that a message spells is marked as literal, so any
    other is the template's own.
    """
    text = template.render(chat.messages, chat.variables)
    _refuse_dropped_messages(template, chat)
    if template.has_marks(chat.variables):
        return _by_marks(chat, text)
    spans = [_turn(template, chat, index, text) for index in chat.answers if is_trained(chat.messages[index])]
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    if edges != sorted(edges):
        raise Unusable(f"the assistant's turns overlap in the chat template's text; {_ADVICE}")
    return [text[start:stop] for start, stop in pairwise(edges)]


def _refuse_dropped_messages(template: ChatTemplate, chat: Conversation) -> None:
    """Refuse a conversation if the template drops a message, as many silently do for a role they do not know."""
    tags = [f"{SENTINEL}{index:09}" for index in range(len(chat.messages))]
    tagged = [message | {"content": message["content"] + tag} for message, tag in zip(chat.messages, tags)]
    text = template.render(tagged, chat.variables)
    for number, (message, tag) in enumerate(zip(chat.messages, tags), 1):
        if tag not in text and message["content"].strip() and not message.get("tool_calls"):
            raise Unusable(f"the chat template leaves out message {number}, whose role is {message['role']}")


def _by_marks(chat: Conversation, text: str) -> list[str]:
    parts = re.split(f"{OPEN}|{CLOSE}", text)
    wanted = [is_trained(chat.messages[index]) for index in chat.answers]
    if re.findall(f"{OPEN}|{CLOSE}", text) != [OPEN, CLOSE] * (len(parts) // 2) or not any(parts[1::2]):
        raise Unusable("the chat template's `generation` blocks are nested, or enclose none of it")
    if all(wanted):
        return parts
    if len(wanted) != len(parts) // 2:
        raise Unusable("some answers are no targets, and the chat template has not one `generation` block for each")
    for number in (number for number, trained in enumerate(wanted) if not trained):
        parts[2 * number : 2 * number + 2] = parts[2 * number] + parts[2 * number + 1], ""
    return parts


def _turn(template: ChatTemplate, chat: Conversation, index: int, text: str) -> tuple[int, int]:
    """Find an assistant turn in the text: from where the model would begin to write, through its end-of-turn token."""
    message = chat.messages[index]
    prompt = None
    with suppress(Unusable):
        prompt = template.render(chat.messages[:index], chat.variables, prompt=True)
    if prompt and text.startswith(prompt) and not message.get("tool_calls"):
        end = _end_of_turn(template, text, len(prompt))
        if end and text[len(prompt) : end.start()].strip() == message["content"].strip():
            return len(prompt), end.end()
    return _turn_by_sentinel(template, chat, index, text, prompt)


def _turn_by_sentinel(
    template: ChatTemplate, chat: Conversation, index: int, text: str, prompt: str | None
) -> tuple[int, int]:
    """Find a turn that has more or less than its content, or whose template renders earlier turns differently.

    With a sentinel in the message's place, all the text before and after the turn must stay as it is.
    """
    changed = [*chat.messages[:index], {"role": "assistant", "content": SENTINEL}, *chat.messages[index + 1 :]]
    before, *after = template.render(changed, chat.variables).split(SENTINEL)
    # The prompt may end before the content, where the model is to write an empty block of reasoning.
    if prompt and before.startswith(prompt) and prompt != template.render(chat.messages[:index], chat.variables):
        before = prompt
    if len(after) == 1 and text.startswith(before):
        ours, theirs = _end_of_turn(template, text, len(before)), _end_of_turn(template, after[0], 0)
        if ours and theirs and text[ours.end() :] == after[0][theirs.end() :]:
            return len(before), ours.end()
    raise Unusable(f"the targets of message {index + 1} cannot be found for certain; {_ADVICE}")


def _end_of_turn(template: ChatTemplate, text: str, start: int) -> re.Match[str] | None:
    assert template.end_of_turn is not None
    return re.compile(f"(?<!{LITERAL}){re.escape(template.end_of_turn)}").search(text, start)
