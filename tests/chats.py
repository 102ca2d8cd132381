"""Conversations and chat templates for the tests."""

import json
import random
from itertools import pairwise

from tests.support import documents

TOKENS = ["<|user|>", "<|assistant|>", "<|system|>", "<|tool|>", "<|end|>"]
# With marks, for transformers to find the targets by. `unmarked` gives the same text without them.
MARKED = """{% for m in messages %}{{ '<|' + m.role + '|>\\n' }}
{%- if m.role == 'assistant' %}{% generation %}{{ m.content }}
{%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>{% endgeneration %}
{%- else %}{{ m.content }}{% if loop.first and tools %}{{ tools | tojson }}{% endif %}<|end|>{% endif %}{{ '\\n' }}
{%- endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"""


def unmarked(template):
    return template.replace("{% generation %}", "{% if true %}").replace("{% endgeneration %}", "{% endif %}")


TEMPLATE = unmarked(MARKED)


def conversations(count, seed=0):
    """Of one or two exchanges, some with a system message."""
    draw, texts = random.Random(seed), (text.partition(".")[0] for text in documents(5 * count, seed))
    roles = ([*draw.choice([[], ["system"]]), *["user", "assistant"] * draw.randint(1, 2)] for _ in range(count))
    return [[{"role": role, "content": next(texts)} for role in each] for each in roles]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_chats(path, chats):
    return write_records(path, ({"messages": chat} for chat in chats))


def as_transformers(tokenizer, messages, template=None, **variables):
    """The ids, and whether each is a target."""
    found = tokenizer.apply_chat_template(
        messages, chat_template=template, return_dict=True, return_assistant_tokens_mask=True, **variables
    )
    return found["input_ids"], list(map(bool, found["assistant_masks"]))


def documents_in(stream):
    starts = [*stream.document_starts().tolist(), stream.size]
    spans = [(start, stop - start) for start, stop in pairwise(starts)]
    return [(stream.read(*span).tolist(), stream.mask(*span).tolist()) for span in spans]
