"""Tokenizes preference pairs and prompts as TRL does: messages go through the chat template, and text as it is."""

from functools import cached_property
from itertools import takewhile
from typing import Any

from ostro.data.chat.conversations import Message, Unusable, conversation_of, is_messages
from ostro.data.chat.encoding import ChatEncoder, Rendered
from ostro.data.formats import flaw
from ostro.data.tokenizer import Tokenizer
from ostro.data.tokens import SECOND, TARGET
from ostro.files import digest


class RecordEncoder(ChatEncoder):
    """A pair becomes one document: the prompt with the chosen answer, and then the prompt with the rejected one."""

    @property
    def digest(self) -> str:
        return super().digest if "default" in self.template.texts else digest(sorted(self.special))

    def prompt(self, prompt: Any, extras: dict[str, Any]) -> Rendered:
        if _is_chat([prompt], extras):
            messages = _messages(prompt, "user")
            if messages[-1]["role"] == "assistant":
                raise Unusable("the prompt ends with the assistant's message, so there is nothing to answer")
            ids = self.encode_prompt(conversation_of(messages, extras))
        else:
            ids = self._text_ids(prompt) or [self.tokenizer.start_id]
        return self._document(ids, bytearray(len(ids)), ids)

    def pair(self, prompt: Any, sides: list[Any], extras: dict[str, Any]) -> Rendered:
        """Encode a pair. With no `prompt`, that is what the two sides begin with."""
        if _is_chat([prompt, *sides], extras):
            asked, answers = _parted(_messages(prompt, "user"), [_messages(each, "assistant") for each in sides])
            start = self.encode_prompt(conversation_of(asked, extras))
            rows = [self.encode_prompt(conversation_of(asked + each, extras), answered=True) for each in answers]
        else:
            eos = self.tokenizer.eos
            rows = [
                [*self._text_ids(_text(prompt or "") + _text(each).removesuffix(eos)), self.tokenizer.eos_id]
                for each in sides
            ]
            start = rows[0][:-1] if prompt is None else self._text_ids(prompt)
        alike = takewhile(lambda tokens: len(set(tokens)) == 1, zip(start, *(row[:-1] for row in rows)))
        if not (shared := len(list(alike))):
            rows, shared = [[self.tokenizer.start_id, *row] for row in rows], 1
        masks = [bytearray(shared) + bytearray([TARGET]) * (len(row) - shared) for row in rows]
        masks[1][0] = SECOND
        return self._document(rows[0] + rows[1], masks[0] + masks[1], rows[0][:shared] if prompt is None else start)

    @cached_property
    def _reading(self) -> Tokenizer:
        return self.tokenizer.reading_as_tokens(list(self.special))

    def _text_ids(self, text: Any) -> list[int]:
        return self.tokenizer.prefix + self._reading.encode(_text(text))

    def _document(self, ids: list[int], mask: bytearray, prompt: list[int]) -> Rendered:
        """Records are held out by their prompts, so that no prompt is on both sides."""
        key = self.tokenizer.decode(prompt if prompt[1:] else ids)
        return Rendered(key, [], key, encoded=(ids, mask))


def _is_chat(values: list[Any], extras: dict[str, Any]) -> bool:
    return any(extras.values()) or any(is_messages(each) for each in values)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise Unusable(f"a prompt or an answer is {'null' if value is None else f'of type {type(value).__name__}'}")
    if problem := flaw(value, raw=False):
        raise Unusable(problem[1])
    return value


def _messages(value: Any, role: str) -> list[Message]:
    if is_messages(value):
        return value
    return [] if value is None and role == "user" else [{"role": role, "content": _text(value)}]


def _parted(prompt: list[Message], sides: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Part a pair into its prompt and its answers. Sides that begin with a question have all of the prompt in them."""
    repeats = not prompt or sides[0][0]["role"] in ("system", "user")
    wholes = sides if repeats else [prompt + each for each in sides]
    shared = next((place for place, (one, other) in enumerate(zip(*wholes)) if one != other), min(map(len, wholes)) - 1)
    if not shared or any(each[shared]["role"] != "assistant" for each in wholes):
        raise Unusable("`chosen` and `rejected` should be the assistant's answers to one prompt")
    return wholes[0][:shared], [each[shared:] for each in wholes]
