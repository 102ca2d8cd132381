"""Every chat template that TRL ships with a marked twin: Ostro's text is transformers', and its targets the twin's."""

import re
from collections import Counter
from pathlib import Path

import pytest
import tokenizers
import transformers
import trl

from ostro.data.chat.conversations import Unusable, conversation_of, messages_of
from ostro.data.chat.encoding import ChatEncoder
from ostro.data.chat.template import ChatTemplate
from ostro.data.tokenizer import Tokenizer
from ostro.errors import InputError

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.name.removesuffix("_training.jinja") for path in FOLDER.glob("*_training.jinja"))
SPECIAL = r"<\|[\w:]+\|?>|<\w+\|>|<\uff5c[^<>\s]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
SPECIAL += "|</?(?:assistant|user|system)>"
ROLES = [f"<|{role}|>" for role in ("system", "user", "assistant")]


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


TOOL = {
    "name": "tides",
    "description": "Tides.",
    "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}},
}
CALL = {"type": "function", "id": "call00000", "function": {"name": "tides", "arguments": {"port": "North"}}}
THOUGHT = {"reasoning_content": "Full moon.", "thinking": "Full moon."}
CHATS = {
    "plain": turns("High tide?", "At six."),
    "multi-turn": turns("High tide?", "At six.", "And low?", "At noon."),
    "system": [{"role": "system", "content": "Be brief."}, *turns("High tide?", "At six.", "And low?", "At noon.")],
    "reasoning": [*turns("High tide?"), {"role": "assistant", "content": "At six."} | THOUGHT],
    "tools": [
        *turns("High tide?"),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "name": "tides", "tool_call_id": "call00000", "content": "Six sharp"},
        {"role": "assistant", "content": "At six."},
    ],
}


def tokenizers_for(text):
    """A token for each byte, and for each control token that a template spells. Returns Ostro's and transformers'."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *ROLES, *sorted(set(re.findall(SPECIAL, text)))])
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    ours = Tokenizer(tokenizers.Tokenizer.from_str(backend.to_str()), "</s>", "<s>")
    ours.set_chat_templates({"default": text})
    return ours, theirs


def by_transformers(tokenizer, template, kind):
    """Its text and each span of targets, or None if it fails or drops some of the conversation."""
    tools = {"tools": [{"type": "function", "function": TOOL}]} if kind == "tools" else {}
    in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in CHATS[kind]]
    wanted = {"reasoning": ["Full moon"], "tools": ["North", "Six sharp", "Where"], "system": ["Be brief"]}.get(
        kind, []
    )
    for messages in (CHATS[kind], in_parts):
        try:
            found = tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                return_dict=True,
                return_assistant_tokens_mask="generation %" in template or "generation -%" in template,
                **tools,
            )
        except Exception:
            continue
        text = tokenizer.decode(found["input_ids"])
        if all(each in text for each in ("High tide", "At six", *wanted)) and "{'type'" not in text:
            return text, spans(tokenizer, found["input_ids"], found.get("assistant_masks", ()))
    return None


def spans(tokenizer, ids, mask):
    marks = "".join(str(int(each)) for each in mask)
    return [tokenizer.decode(ids[slice(*each.span())]).strip() for each in re.finditer("1+", marks)]


def outcomes(name):
    text, twin = ((FOLDER / f"{name}{ending}.jinja").read_text() for ending in ("", "_training"))
    ours, theirs = tokenizers_for(text)
    encoder = ChatEncoder(ChatTemplate(ours))
    for kind, messages in CHATS.items():
        if (plain := by_transformers(theirs, text, kind)) is None:
            continue
        extras = {"tools": [{"type": "function", "function": TOOL}]} if kind == "tools" else {}
        try:
            ((ids, mask),) = encoder.encode_batch(
                [encoder.render(conversation_of(messages_of(messages, "it"), extras))]
            )
            found = theirs.decode(ids), spans(theirs, ids, mask)
        except (Unusable, InputError) as error:
            found = str(error), []
        marked = plain if plain[1] else by_transformers(theirs, twin, kind)  # a template's own marks come first
        yield kind, found, plain[0], marked


def difference(found, text, marked):
    """Name the reason why Ostro's text or targets are not those of the references, or return None if there is none."""
    own, targets = found
    if marked is None:
        return "the twin drops some of the conversation" if own.startswith(text) else None
    if targets == marked[1]:
        if own == text:
            return "equal"
        return "a last turn is closed, as in the twin" if own == marked[0] and own.startswith(text) else None
    if own != text or len(targets) != len(marked[1]):
        return None
    if marked[0] != text:
        bare = [[re.sub(r"</?think>|</s>|<\|im_end\|>|\s", "", each) for each in side] for side in (targets, marked[1])]
        is_closed = all(each.endswith(">") for each in targets)
        return "the twin has another text" if bare[0] == bare[1] and is_closed else None
    if all(ours.endswith(theirs) for ours, theirs in zip(targets, marked[1])):
        extra = {ours.removesuffix(theirs).strip() for ours, theirs in zip(targets, marked[1])}
        if extra <= {"", "</think>", "<|turn>model", "<think>\nFull moon.\n</think>"}:
            return "the twin omits what no generation prompt supplies"
    return None


@pytest.mark.slow
def test_released_templates_give_transformers_text_and_their_twins_targets():
    counts, undefended = Counter(), []
    for name in NAMES:
        for kind, found, text, marked in outcomes(name):
            counts[reason := difference(found, text, marked)] += 1
            undefended += [(name, kind, found, text, marked)] * (reason is None)
    print(len(NAMES), "templates:", dict(counts))
    assert not undefended
    assert counts["equal"] > 3 * len(NAMES) > 200


def test_the_comparison_sees_a_closing_token_that_is_no_target():
    _, (text, targets), theirs, marked = next(outcomes("llama3"))
    assert difference((text, targets), theirs, marked) == "equal"
    assert difference((text, [targets[0].removesuffix("<|eot_id|>")]), theirs, marked) is None
