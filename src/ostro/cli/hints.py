"""Adds the likely fix to the parser's complaints."""

from typing import Any

from typer.core import TyperCommand


class HintingCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        runs_plugins = any(each.name == "trust_code" for each in self.params)
        if not runs_plugins:  # so there is nothing to allow, and the flag is harmless
            args = [each for each in args if each != "--trust-code"]
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # the class of a usage error is private to typer
            message = getattr(error, "message", "")
            if message.startswith(("No such option", "Got unexpected extra")):
                vars(error).update(message=f"{message}\n{self._hint()}", possibilities=None)
            raise

    def _hint(self) -> str:
        flags = [each.opts[0] for each in self.params if each.param_type_name == "option"]
        hint = f"The options of {self.name} are {', '.join(flags)}."
        if any(each.name in ("overrides", "grid") for each in self.params):
            hint += " A recipe's key takes no dashes: write train.steps=100 or run_dir=runs/mine."
        return hint
