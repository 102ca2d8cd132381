"""Finds the assistant's turns in a chat template's text, in time that is linear in the conversation.

A turn begins where the generation prompt ends, and runs to its last closing token. Both are asked of the template.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise, takewhile

from ostro.data.chat.conversations import CLOSE, OPEN, SENTINEL, Message, Unusable, is_trained
from ostro.errors import InputError

Span = tuple[int, int]
Render = Callable[[list[Message], bool], str]  # the messages, and whether to add the generation prompt
MARKS = re.compile(f"{OPEN}|{CLOSE}")
_ADVICE = "enclose the targets in {% generation %} and {% endgeneration %}, in a tokenizer.chat_template"
_TAG = re.compile(rf"{SENTINEL}(\d{{9}})[01]")
_THOUGHT = "<[^<>]*>?(?:think|thought)"  # markup that opens reasoning
_QUESTION = {"role": "user", "content": f"{SENTINEL}{0:010}{SENTINEL}{1:010}"}


def by_marks(messages: list[Message], text: str) -> tuple[str, list[Span]]:
    """Return the text without its marks, and what `generation` blocks enclose of the trained turns."""
    marks = list(MARKS.finditer(text))
    edges = [mark.start() - number * len(OPEN) for number, mark in enumerate(marks)]
    spans = list(zip(edges[::2], edges[1::2]))
    wanted = [is_trained(each) for each in messages if each["role"] == "assistant"]
    if [mark[0] for mark in marks] != [OPEN, CLOSE] * len(spans) or all(start == stop for start, stop in spans):
        raise Unusable("the chat template's `generation` blocks are nested, or enclose none of it")
    if not all(wanted) and len(wanted) != len(spans):
        raise Unusable("some answers are no targets, and the chat template has not one `generation` block for each")
    return MARKS.sub("", text), [span for n, span in enumerate(spans) if all(wanted) or wanted[n]]


class Turns:
    """Finds the turns under a template with no marks.

    With tags around all other messages' content, what lies between two tags is an answer with its header and closers.
    """

    def __init__(self, messages: list[Message], render: Render, controls: re.Pattern[str]) -> None:
        self._controls, self._render = controls, render
        self._messages = [each if _stays_untagged(each) else _tagged(each, n) for n, each in enumerate(messages)]
        self._headers: dict[str, tuple[str, str]] = {}  # by the role before
        self._closers: dict[object, tuple[set[str], str]] = {}  # by whether it calls tools, and the role after

    def find(self, text: str) -> tuple[str, list[Span]]:
        """Return the text, with a closing token added if the last turn has none, and the trained turns."""
        parts = _TAG.split(self._render(self._messages, False))
        spans, cursor = [], 0
        after = dict(zip([-1, *map(int, parts[1::2])], parts[::2]))  # the text after each tagged message
        for index, message in enumerate(self._messages):
            if index not in after and not _stays_untagged(message):
                raise Unusable(f"the chat template leaves out message {index + 1}, whose role is {message['role']}")
        for index, message in enumerate(self._messages):
            if message["role"] != "assistant":
                continue
            if not index or self._messages[index - 1]["role"] != "assistant":
                first, region = index, after.get(index - 1, "")
            start, stop, ending = self._locate(region, index, first)
            anchor = control.start() if (control := self._controls.search(region, 0, start)) else 0
            if (found := text.find(region[anchor:stop], cursor)) < 0:
                raise Unusable(f"the targets of message {index + 1} cannot be found for certain; {_ADVICE}")
            cursor, region = found + stop - anchor, region[stop:]
            text = text[:cursor] + ending + text[cursor:] if ending else text
            if is_trained(message):
                spans.append((found + start - anchor, cursor + len(ending)))
                said = message["content"].strip()  # which a template may put after the result of a call
                if (
                    "tool_calls" in message
                    and said not in text[found:cursor]
                    and (late := text.find(said, cursor)) >= 0
                ):
                    spans.append((late, late + len(said)))
            cursor -= len(self._last_control(text[found:cursor]))  # which may open the next header
        return text, [(max(start, before), stop) for (_, before), (start, stop) in pairwise([(0, 0), *spans])]

    def _locate(self, region: str, index: int, first: int) -> tuple[int, int, str]:
        """Find a turn in the region that it begins. It is one of several in a row, from `first` on."""
        header, generation = self._header(first)
        if index == first and index:
            start = _common(header, region)
        else:  # as it would follow a question
            opening = re.split(_THOUGHT, generation)[0]
            start = max(0, region.find(opening if opening in region else generation[:4]))
            start += _common(generation, region[start:])
        closers, ending = self._closers_of(index, generation)
        follows = index + 1 < len(self._messages) and self._messages[index + 1]["role"] == "assistant"
        ends = [each.end() for each in self._controls.finditer(region, start) if each[0] in closers]
        if ends and not (ending and index + 1 == len(self._messages)):
            return start, ends[0 if follows else -1], ""
        if not ending:
            raise Unusable(f"the end of message {index + 1} cannot be found for certain; {_ADVICE}")
        return start, len(region.rstrip()), ending

    def _header(self, index: int) -> tuple[str, str]:
        """Return all that comes between the message before and the answer, and the generation prompt alone."""
        before = self._messages[:index] or [_QUESTION]
        role = before[-1]["role"]
        if role not in self._headers:
            header, bare = self._tail(before, True), self._tail(before, False)
            shared = _common(header, bare)
            if header == bare:  # a template that always prompts, or never does
                between = self._between([*before, _tagged({"role": "assistant", "content": ""}, index)])
                header = between if between.startswith(header) and not self._controls.findall(header)[1:] else header
                control = self._controls.search(header)
                shared = len(header) - len(header[control.end() :].lstrip()) if control else len(header)
            self._headers[role] = header, header[shared:]
        return self._headers[role]

    def _closers_of(self, index: int, generation: str) -> tuple[set[str], str]:
        """Return the tokens that may end a turn. If that is the next role's, also return the one for a last turn."""
        message, later = self._messages[index], self._messages[index + 1 : index + 2]
        key = bool(message.get("tool_calls")), later[0]["role"] if later else None
        if key not in self._closers:
            plain = _tagged({"role": "assistant", "content": ""}, index)
            before = self._messages[:index]
            before = before if before and before[-1]["role"] != "assistant" else [_QUESTION]
            own = self._endings([*before, plain], generation)
            usual = _QUESTION | {"role": "tool"} if key[0] and not later else _QUESTION  # to follow a last turn
            ending = "" if own else self._first_control(self._between([*before, plain, usual]))
            if not own:  # the next turn's first token closes this one
                own = {self._first_control(self._between([*before, plain, *(later or [usual])]))}
            else:
                between = self._between([*before, plain, _QUESTION]) if later else "".join(own)
                own |= set() if any(each in between for each in own) else {self._first_control(between)}
                own |= self._endings([*before, message], generation) if key[0] else set()
            self._closers[key] = own, ending
        if "" in self._closers[key][0]:
            raise InputError(
                "The chat template ends the assistant's turns with no special token, so a model could not learn to "
                "stop. If it has such a token, add it to tokenizer.add_tokens; or write {{ eos_token }} after each."
            )
        return self._closers[key]

    def _endings(self, messages: list[Message], generation: str) -> set[str]:
        """Return the last token of a last turn, when the text ends with it and when another turn is prompted for."""
        found = set()
        for prompt in (False, True):
            with suppress(Unusable):
                tail = self._tail(messages, prompt)
                if not prompt or tail.endswith(generation):
                    found.add(self._last_control(tail.removesuffix(generation)))
        return found - {""}

    def _tail(self, messages: list[Message], prompt: bool) -> str:
        return _TAG.split(self._render(messages, prompt))[-1]

    def _between(self, messages: list[Message]) -> str:
        """Return the text between the last two messages."""
        return _TAG.split(self._render(messages, False))[-5]

    def _first_control(self, text: str) -> str:
        return control[0] if (control := self._controls.match(text.lstrip())) else ""

    def _last_control(self, text: str) -> str:
        return next(reversed(self._controls.findall(text[-2000:])), "")


def _stays_untagged(message: Message) -> bool:
    return message["role"] == "assistant" or (message["role"] == "system" and not message["content"])


def _tagged(message: Message, index: int) -> Message:
    content = message["content"].strip() if isinstance(message["content"], str) else ""
    return message | {"content": f"{SENTINEL}{index:09}0{content}{SENTINEL}{index:09}1"}


def _common(header: str, text: str) -> int:
    """Return how much of a text the header takes. If they part, that ends after a token and before any reasoning."""
    length = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(header, text))))
    whole = re.match(rf"(?s).*?(?={_THOUGHT})|.*[\s>\]]", header[:length])
    return length if length == len(header) else whole.end() if whole else 0
