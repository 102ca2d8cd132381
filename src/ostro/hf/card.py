"""The model card of an export."""

import re
from collections.abc import Iterable
from typing import Any

from ostro.data.companions import CARD_MARK, front_matter

_NOTICES = "notices carried over"


def model_card(class_name: str, metadata: dict[str, Any], base_card: bytes, notices: Iterable[str]) -> str:
    """The metadata stands in an indented code block, one to a line, where a user's text cannot become markup."""
    if listed := ", ".join(notices):
        metadata = metadata | {_NOTICES: listed}
    lines = [f"{label}: {f'{value:,}' if isinstance(value, int) else value}" for label, value in metadata.items()]
    block = "\n".join(f"    {_printable(line)}" for line in lines)
    return (
        f"---\nlibrary_name: transformers\npipeline_tag: text-generation\n{_licence(base_card)}"
        f"tags:\n{CARD_MARK}---\n\n"
        f"# A {class_name} exported by Ostro\n\n"
        "It loads with `AutoModelForCausalLM` and `AutoTokenizer`, and needs no custom code.\n\n"
        f"{block}\n"
    )


def carried_notices(card: str) -> list[str]:
    """The licence files that an export wrote, as against any that its user has added."""
    found = re.search(rf"^    {_NOTICES}: (.*)$", card, re.MULTILINE)
    return found[1].split(", ") if found else []


def _licence(card: bytes) -> str:
    """Many models state their licence nowhere but in their card."""
    entries = re.findall(r"^license(?:_name|_link)?:.*\n(?:[ -].*\n)*", front_matter(card), re.MULTILINE)
    return "".join(f"{_printable(line)}\n" for entry in entries for line in entry.splitlines())


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
