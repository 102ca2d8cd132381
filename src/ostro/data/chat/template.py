"""A tokenizer's chat template, with the variables that it is given."""

import datetime
import re
from functools import cached_property
from typing import Any

from ostro.data.chat.conversations import Message, Unusable
from ostro.data.tokenizer import END_OF_TURN, Tokenizer
from ostro.errors import InputError
from ostro.files import digest


class ChatTemplate:
    """A tokenizer may have none, which is an error only once a conversation is rendered."""

    def __init__(
        self, tokenizer: Tokenizer, date: datetime.date | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """`date` is today's, for a template that asks. `options` are variables of its own, such as enable_thinking."""
        self.tokenizer = tokenizer
        self.texts = tokenizer.chat_templates
        tells_date = any("strftime_now" in text for text in self.texts.values())
        self.date = (date or datetime.date.today()) if tells_date else None
        named = tokenizer.settings | {"eos_token": tokenizer.eos, "bos_token": tokenizer.named_bos, END_OF_TURN: None}
        self.variables = {key: value for key, value in named.items() if key.endswith("_token") and value}
        self.variables |= options or {}

    @cached_property
    def digest(self) -> str:
        return digest([self.texts, self.variables, str(self.date)])

    def has_marks(self, variables: dict[str, Any]) -> bool:
        return re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self._text_for(variables)) is not None

    def render(self, messages: list[Message], variables: dict[str, Any], prompt: bool) -> str:
        """Render messages, with markers around any `generation` blocks. `prompt` adds the generation prompt."""
        from ostro.data.chat.jinja import compiled  # so that only a run with conversations imports Jinja

        template = compiled(self._text_for(variables))
        given = {"tools": None, "documents": None} | self.variables | variables
        given |= {"messages": messages, "add_generation_prompt": prompt, "strftime_now": self._strftime}
        try:
            return template.render(given)
        except Exception as error:  # a template is a program, and may raise anything
            raise Unusable(f"the chat template refuses it ({type(error).__name__}: {error})") from None

    def reads(self, variable: str, variables: dict[str, Any]) -> bool:
        return variable in re.findall(r"\w+", self._text_for(variables))

    def _text_for(self, variables: dict[str, Any]) -> str:
        if "default" not in self.texts:
            raise InputError(
                "The tokenizer has no chat template, which conversations need. Set the recipe's "
                "tokenizer.chat_template to a Jinja file, or to a model that has one."
            )
        return self.texts["tool_use" if variables.get("tools") and "tool_use" in self.texts else "default"]

    def _strftime(self, pattern: str) -> str:
        return (self.date or datetime.date.min).strftime(pattern)
