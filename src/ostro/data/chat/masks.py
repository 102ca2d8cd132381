"""Finds the targets in a rendered conversation: for certain, or not at all.

An end-of-turn token that a message spells is marked as literal, so any other is the template's own.
"""

import re
from contextlib import suppress
from itertools import pairwise

from ostro.data.chat.conversations import Conversation, Unusable, is_trained
from ostro.data.chat.markers import CLOSE, LITERAL, OPEN, SENTINEL
from ostro.data.chat.template import ChatTemplate

_ADVICE = "enclose the targets in {% generation %} and {% endgeneration %}, in a tokenizer.chat_template"


def rendered_parts(template: ChatTemplate, chat: Conversation) -> list[str]:
    """The text, cut so that every second part is of targets, from the second on."""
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
    """Many templates pass over a role that they do not know, without a word."""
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
    """From where the model would begin to write, to the end of its end-of-turn token."""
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
    """For a turn with more or less than its content, or a template that renders earlier turns differently.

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
