"""One conversation from a record, whichever of the usual forms it has."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from ostro.data.formats import flaw, parsed

Message = dict[str, Any]  # as transformers has it; an assistant's with `weight: 0` is no target
MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_ROLES = (
    {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
    | dict.fromkeys(["human", "prompter"], "user")
    | dict.fromkeys(["gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant")
    | dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool")
)
# A message or a record in which one of these is false is no target.
_KEEPS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "label")
_REASONING = ("reasoning_content", "thinking", "reasoning")  # names for one thing, of which templates read two
_PARTS = ("text", "input_text", "output_text", *_REASONING)

# Markers that Ostro puts through a chat template, to find places in its text.
# They are digits, which no filter changes, and no end of one is the beginning of another.
MARK = "9302718465012837465521"
LITERAL = MARK + "0"  # before a special token that a message spells
OPEN = MARK + "1"  # these two enclose targets
CLOSE = MARK + "2"
SENTINEL = MARK + "3"  # stands for a message's content


class Unusable(Exception):
    """Why a record is no conversation, or cannot be rendered as one."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)  # for the template: tools, documents and its own

    def __iter__(self) -> Iterator[str]:
        """Yield the messages' text, for a tokenizer to learn from."""
        return (
            each if isinstance(each := message["content"], str) else json.dumps(each, ensure_ascii=False, default=str)
            for message in self.messages
        )

    @property
    def has_targets(self) -> bool:
        answers = (each for each in self.messages if each["role"] == "assistant")
        return any(is_trained(each) and (each["content"].strip() or each.get("tool_calls")) for each in answers)


def is_trained(message: Message) -> bool:
    return bool(message.get("weight", 1))


def is_unwanted(marked: dict[str, Any]) -> bool:
    """Tell whether a record, a message or a part is marked as no target, in any trainer's spelling."""
    said = {
        str(key).strip().lower(): str(value).strip().lower()
        for key, value in marked.items()
        if not isinstance(value, list | dict)
    }
    return any(said.get(key) in ("false", "0", "0.0") for key in _KEEPS) or said.get("masked") in ("true", "1")


def is_messages(value: Any) -> bool:
    first = parsed(value[0]) if isinstance(value, list) and value else None
    return isinstance(first, dict) and _role_in(first) is not None


def conversation_of(messages: list[Message], extras: dict[str, Any]) -> Conversation:
    """Build a conversation. `extras` may have a record's `system`, `tools`, `documents` and `chat_template_kwargs`."""
    system = extras.get("system")
    variables = parsed(extras.get("chat_template_kwargs")) or {}
    if system and not (messages and messages[0]["role"] == "system"):
        messages = [{"role": "system", "content": _text_of(system, "the field 'system'")}, *messages]
    if not isinstance(variables, dict):
        raise Unusable("the field 'chat_template_kwargs' is not an object")
    for name in ("tools", "documents"):
        if listed := parsed(extras.get(name)):
            if not isinstance(listed, list):
                raise Unusable(f"the field {name!r} is not a list")
            variables = variables | {name: list(map(parsed, listed))}
    if problem := flaw(json.dumps([messages, variables], ensure_ascii=False, default=str), raw=False):
        raise Unusable(problem[1])
    return Conversation(messages, variables)


def chat_of(given: Any, system: str | None = None) -> Conversation:
    """Build a conversation for a model to answer, from a user's message, a list of messages, or a record."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    record = given if isinstance(given, dict) else {"messages": given}
    messages = messages_of(next((record[name] for name in MESSAGE_FIELDS if name in record), None), "`messages`")
    if not messages or messages[-1]["role"] == "assistant":
        raise Unusable("it should end with a message for the assistant to answer")
    if system is not None and (record.get("system") or messages[0]["role"] == "system"):
        raise Unusable("it has a system message already")
    return conversation_of(messages, record | ({} if system is None else {"system": system}))


def messages_of(value: Any, name: str, ignore: Collection[str] = ()) -> list[Message]:
    """Convert a list of messages to transformers' form, without the fields to `ignore`."""
    listed = parsed(value)
    if not isinstance(listed, list):
        found = "null" if listed is None else "not JSON" if isinstance(listed, str) else f"a {type(listed).__name__}"
        raise Unusable(f"{name} should be a list of messages, and is {found}")
    messages = (_message(parsed(each), f"message {n} of {name}", ignore) for n, each in enumerate(listed, 1))
    dropped = {*ignore, *(_REASONING if "reasoning_content" in ignore else ())} - {"weight"}  # that is Ostro's by now
    return [{key: value for key, value in each.items() if key not in dropped} for each in messages]


def exchange_of(prompts: dict[str, Any], name: str, completion: Any, ignore: Collection[str]) -> list[Message]:
    """Turn a prompt and a completion, each text or messages, into messages. A blank line joins a prompt's fields."""
    (first, value), *_ = prompts.items()
    if len(prompts) == 1 and is_messages(value):
        asked = [each | {"weight": 0} for each in messages_of(value, f"the field {first!r}", ignore)]
    else:
        texts = [_text_of(each, f"the field {key!r}") for key, each in prompts.items() if each or key == first]
        asked = [{"role": "user", "content": "\n\n".join(texts)}]
    if is_messages(completion):
        return asked + messages_of(completion, f"the field {name!r}", ignore)
    return [*asked, {"role": "assistant", "content": _text_of(completion, f"the field {name!r}")}]


def _role_in(message: dict[str, Any]) -> Any:
    return next((value for key, value in message.items() if key.lower() in ("role", "from") and value), None)


def _message(given: Any, name: str, ignore: Collection[str]) -> Message:
    if not isinstance(given, dict) or not isinstance(written := _role_in(given), str):
        raise Unusable(f"{name} is not an object with a `role` or a `from`")
    if (written := written.strip().lower()) not in _ROLES:
        raise Unusable(f"{name} has the role {written[:40]!r}, which is none of system, user, assistant and tool")
    own = {key.lower(): value for key, value in given.items()}
    key = next((key for key in ("content", "value") if own.get(key) is not None), None)
    rest = {k: value for k, value in given.items() if value is not None}
    rest = {k: value for k, value in rest.items() if k.lower() not in ("role", "from", "content", "value")}
    role = _ROLES[written]
    content = own[key] if key else ""
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if written in ("function_call", "tool_call"):
        calls, content = content, ""
    elif key is None and not calls and role != "tool":
        raise Unusable(f"{name} has no `content` or `value`")
    rest = {k: value for k, value in rest.items() if k not in ignore}
    if rest.get("weight", 1) not in (0, 1):
        raise Unusable(f"{name} has the weight {rest['weight']!r}, and only 0 and 1 have a meaning")
    parts: Any = content if _is_parts(content) else []
    marks = {is_unwanted(each) for each in (*parts, *rest.get("train_detail", ()))}
    if role == "assistant" and True in marks and (len(marks) > 1 or "train_detail" in rest):
        raise Unusable(f"{name} has `train`, `weight` or `train_detail` for a part of it, and is a target whole or not")
    if is_unwanted(rest) or True in marks:
        rest["weight"] = 0
    thoughts = [part for part in parts if part["type"] in _REASONING]
    texts = (part.get(key) for part in thoughts for key in (*_REASONING, "text", "content", "value"))
    thought = "\n".join(each for each in texts if isinstance(each, str))
    if reasoning := next(filter(None, [*map(rest.get, _REASONING), thought]), None):
        rest = {"thinking": reasoning} | rest | {"reasoning_content": _text_of(reasoning, f"the reasoning of {name}")}
    if role != "tool" or isinstance(content, str) or parts:  # a tool's result may be any JSON value
        said = [part for part in parts if part not in thoughts] if parts else content
        content = _text_of(said, f"the content of {name}")
    message = {"role": role, "content": content} | rest
    return message | {"tool_calls": _tool_calls(calls, name)} if parsed(calls) else message


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and part.get("type") in _PARTS for part in content)


def _text_of(content: Any, name: str) -> str:
    if isinstance(content, str):
        return content
    if not (isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)):
        raise Unusable(f"{name} is {'null' if content is None else f'of type {type(content).__name__}'}, not text")
    texts = [
        part.get("text", part.get("content", part.get("value"))) if _is_parts([part]) else None for part in content
    ]
    if other := next((part for part, text in zip(content, texts) if not isinstance(text, str)), None):
        raise Unusable(f"{name} has a part of type {other['type']!r}, and only text can be trained on")
    return "".join(map(str, texts))


def _tool_calls(value: Any, name: str) -> list[dict[str, Any]]:
    """Convert tool calls to transformers' form. The arguments stay as they are: an object, or JSON text."""
    listed = parsed(value)
    calls = []
    for call in map(parsed, listed if isinstance(listed, list) else [listed]):
        outer = call if isinstance(call, dict) and "function" in call else {"type": "function", "function": call}
        function = outer["function"]
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Unusable(f"{name} has a tool call that is not a JSON object with a `name`")
        arguments = next(filter(None, map(function.get, ("arguments", "parameters", "args", "input"))), None)
        if not arguments and (unread := [key for key, each in function.items() if each and isinstance(each, dict)]):
            raise Unusable(f"{name} has a tool call with {unread[0]!r}, and no `arguments`")
        calls.append(outer | {"function": {"name": function["name"], "arguments": arguments or {}}})
    return calls
