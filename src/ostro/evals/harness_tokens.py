"""How lm-eval's own transformers back end turns text into tokens. The built-in copies of its tasks do the same."""

from ostro.data.tokenizer import Tokenizer


def start_token(tokenizer: Tokenizer) -> int:
    """What stands before a text that has no context: the BOS, even one that is never added, or else the EOS."""
    return tokenizer.backend.token_to_id(tokenizer.named_bos or tokenizer.eos)


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool | None = None) -> list[int]:
    if add_special_tokens is None:
        add_special_tokens = not text.startswith(tokenizer.named_bos or tokenizer.eos)
    ids = tokenizer.encode_prompt(text)
    return tokenizer.prefix + ids + tokenizer.suffix if add_special_tokens else ids
