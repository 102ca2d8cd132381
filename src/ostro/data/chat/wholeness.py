"""Checks that a chat template writes all of a conversation, by rendering a copy in which each part has a tag."""

import json
import re
from collections.abc import Callable
from functools import partial

from ostro.data.chat.conversations import SENTINEL, Message, Unusable, is_trained
from ostro.data.formats import parsed

_EARLIER = "The chat template leaves out the reasoning of answers before the last question"
_MARKUP = re.compile(r"(<[^<>\s]{1,30}>|\[/?[A-Z_]+\])")  # at which a template may cut a message
_KEY = SENTINEL + "9"  # of a tagged call's one argument
Tag = Callable[[str], str]  # a part's name -> a new tag


def check_whole(messages: list[Message], render: Callable[[list[Message]], str], is_strict: bool) -> list[str]:
    """Refuse a template that drops a message or a part of an answer. Earlier reasoning may go, with a remark."""
    parts: list[tuple[int, str]] = []

    def tag(number: int, part: str) -> str:
        parts.append((number, part))
        return f"{SENTINEL}{len(parts) - 1:09}"

    text = render([_tagged(message, partial(tag, number)) for number, message in enumerate(messages)])
    if re.search(rf"""'{_KEY}': |\\"{_KEY}""", text):
        raise Unusable("the chat template does not write a call's arguments as JSON")
    found = set(map(int, re.findall(rf"{SENTINEL}(\d{{9}})", text)))
    last_question = max((number for number, each in enumerate(messages) if each["role"] == "user"), default=0)
    remarks = []
    for number, part in (each for index, each in enumerate(parts) if index not in found):
        if (role := messages[number]["role"]) != "assistant":
            raise Unusable(f"the chat template leaves out message {number + 1}, whose role is {role}")
        if part != "tool_calls" and not is_trained(messages[number]):
            continue
        if part == "tool_calls" or (is_strict and (part == "content" or number > last_question)):
            fix = ", or list that in the source's `ignore`" * (part == "reasoning_content")
            raise Unusable(f"the chat template drops some of the `{part}` of message {number + 1}; take another{fix}")
        remarks = [_EARLIER]
    return remarks


def _tagged(message: Message, tag: Tag) -> Message:
    content = message["content"]
    if not isinstance(content, str):  # a tool's result
        return message | {"content": {"result": tag("content")} if isinstance(content, dict) else [tag("content")]}
    pieces = _MARKUP.split(content)
    texts = [index for index in range(0, len(pieces), 2) if pieces[index].strip()]
    for index in {*(texts[:1] if message["role"] == "assistant" else ()), *texts[-1:]}:
        pieces[index] = _enclosed(pieces[index], tag, "content" if index == texts[-1] else "reasoning")
    tagged = message | {"content": "".join(pieces)}
    if (reasoning := message.get("reasoning_content")) and reasoning.strip():
        tagged |= dict.fromkeys(("reasoning_content", "thinking"), _enclosed(reasoning, tag, "reasoning_content"))
    calls = []
    for call in message.get("tool_calls", ()):
        name, given = call["function"]["name"], call["function"]["arguments"]
        arguments = {_KEY: tag("tool_calls") if parsed(given) else ""}
        as_given = json.dumps(arguments) if isinstance(given, str) else arguments
        calls.append(call | {"function": {"name": name + tag("tool_calls"), "arguments": as_given}})
    return tagged | ({"tool_calls": calls} if calls else {})


def _enclosed(text: str, tag: Tag, part: str) -> str:
    return text.replace(text.strip(), f"{tag(part)} {text.strip()} {tag(part)}", 1)
