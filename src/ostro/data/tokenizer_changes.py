"""What a recipe changes in the tokenizer that it starts from: new tokens, and the chat template."""

from pathlib import Path

from ostro.config.data import TokenizerSection
from ostro.data.tokenizer import Tokenizer, backend_of, load_tokenizer
from ostro.errors import InputError

_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")


def apply_changes(tokenizer: Tokenizer, section: TokenizerSection) -> None:
    if section.add_tokens:
        tokenizer.add_tokens(section.add_tokens)
    if section.chat_template and (templates := named_templates(section)) != tokenizer.chat_templates:
        tokenizer.set_chat_templates(templates)


def extend_vocabulary(tokenizer: Tokenizer, model: str) -> None:
    """A tokenizer that stands in for a model's own must have all of its tokens. Any further ones get rows."""
    theirs = backend_of(model).get_vocab()
    if not theirs.items() <= tokenizer.backend.get_vocab().items():
        raise InputError(f"The recipe's tokenizer is not the one of {model}. Set tokenizer=null to use the model's.")
    if further := [token for token in tokenizer.special_tokens if token not in theirs]:
        tokenizer.add_tokens(further)


def is_template_file(name: str) -> bool:
    path = Path(name).expanduser()
    return path.suffix.lower() in _TEMPLATE_SUFFIXES or (path.is_file() and path.suffix.lower() != ".json")


def named_templates(section: TokenizerSection) -> dict[str, str]:
    from ostro.data.chat.jinja import compiled  # so that only a run with a template imports Jinja

    name = section.template_location
    if name is None:
        templates = {"default": section.chat_template or ""}
    elif is_template_file(name):
        try:
            templates = {"default": Path(name).expanduser().read_text("utf-8-sig")}
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read tokenizer.chat_template as a UTF-8 file: {error}.") from None
    else:
        templates = load_tokenizer(Path(name).parent if name.endswith(".json") else name).chat_templates
    if not templates.get("default", "").strip():
        raise InputError(f"tokenizer.chat_template is {name}, which has no chat template.")
    compiled(templates["default"])
    return templates
