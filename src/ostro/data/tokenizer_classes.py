"""What transformers 5's tokenizer classes impose on a tokenizer.json.

Such a class keeps the file's vocabulary, and builds the normalizer, the pre-tokenizer and the decoder
from the settings in tokenizer_config.json. Only its generic class takes the file as it is written.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Regex, decoders, normalizers, pre_tokenizers

Settings = dict[str, Any]
Pipeline = tuple[Any, Any, Any]  # normalizer, pre-tokenizer, decoder
SPACE = "▁"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TokenizerClass:
    kind: str  # of the vocabulary
    pipeline: Callable[[Settings, Any], Pipeline]  # from the settings and the file's own tokenizer
    tokens: dict[str, str]  # defaults, by role
    options: dict[str, Any] = field(default_factory=dict)  # of the vocabulary's model
    around: tuple[str | None, str | None] | None = None  # the roles added before and after a text, if not the file's
    unknown_id: int | None = None  # where it takes the unknown token to be, whatever the file says


def _prefix_space(settings: Settings, default: bool) -> bool:
    return default if settings.get("add_prefix_space") is None else bool(settings["add_prefix_space"])


def _gpt2(settings: Settings, _: Any) -> Pipeline:
    return None, pre_tokenizers.ByteLevel(add_prefix_space=_prefix_space(settings, False)), decoders.ByteLevel()


def _neox(settings: Settings, written: Any) -> Pipeline:
    return normalizers.NFC(), *_gpt2(settings, written)[1:]


def _qwen2(settings: Settings, _: Any) -> Pipeline:
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=_prefix_space(settings, False), use_regex=False)
    return normalizers.NFC(), pre_tokenizers.Sequence([words, as_bytes]), decoders.ByteLevel()


def _byte_fallback_decoder(strip: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strip else steps)


def _llama(settings: Settings, _: Any) -> Pipeline:
    spaced = _prefix_space(settings, True)
    scheme = ("always" if settings.get("legacy") else "first") if spaced else "never"
    return None, pre_tokenizers.Metaspace(SPACE, scheme, split=False), _byte_fallback_decoder(spaced)


def _gemma(_settings: Settings, _: Any) -> Pipeline:
    words = pre_tokenizers.Split(" ", "merged_with_previous")
    return normalizers.Replace(" ", SPACE), words, _byte_fallback_decoder(strip=False)


def _bert(settings: Settings, _: Any) -> Pipeline:
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
        strip_accents=settings.get("strip_accents"),
        lowercase=bool(settings.get("do_lower_case", True)),
    )
    return normalizer, pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()


def _unigram(settings: Settings, written: Any) -> Pipeline:
    """Of the file's normalizers, only SentencePiece's table of characters is kept."""
    steps: Any = written.normalizer if isinstance(written.normalizer, normalizers.Sequence) else [written.normalizer]
    table = next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)
    scheme = "always" if _prefix_space(settings, True) else "never"
    words = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE, scheme)])
    return table, words, decoders.Metaspace(SPACE, scheme)


def _t5(_: Settings, written: Any) -> Pipeline:
    return _unigram({}, written)


_BYTES = dict.fromkeys(("unk_token", "continuing_subword_prefix", "end_of_word_suffix"), None)
_BYTES |= dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False)
_FALLBACK = _BYTES | {"fuse_unk": True, "byte_fallback": True}
_GPT2 = dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")
_LLAMA = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA = _LLAMA | {"sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
_BERT = {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_GEMMA = {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")}

CLASSES = {
    "GPT2Tokenizer": TokenizerClass("BPE", _gpt2, _GPT2, _BYTES),
    "GPTNeoXTokenizer": TokenizerClass("BPE", _neox, _GPT2 | {"pad": "<|padding|>"}, _BYTES, (None, None)),
    "Qwen2Tokenizer": TokenizerClass("BPE", _qwen2, dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>"), _BYTES),
    "LlamaTokenizer": TokenizerClass("BPE", _llama, _LLAMA, _FALLBACK),
    "GemmaTokenizer": TokenizerClass("BPE", _gemma, _GEMMA, {k: v for k, v in _FALLBACK.items() if k != "unk_token"}),
    "RobertaTokenizer": TokenizerClass("BPE", _gpt2, _ROBERTA, _BYTES, ("cls", "sep")),
    "BertTokenizer": TokenizerClass(
        "WordPiece", _bert, _BERT, {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}, ("cls", "sep")
    ),
    "T5Tokenizer": TokenizerClass(
        "Unigram", _t5, {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}, {}, (None, "eos"), 2
    ),
    "XLMRobertaTokenizer": TokenizerClass("Unigram", _unigram, _ROBERTA, {}, ("bos", "eos"), 3),
}
GENERIC = "TokenizersBackend"
_ALIASES = dict.fromkeys(("PreTrainedTokenizer", "PythonBackend", "BloomTokenizer"), GENERIC)
_ALIASES |= {"DistilBertTokenizer": "BertTokenizer", "BartTokenizer": "RobertaTokenizer"}

# The class of a model type whose folder names none.
_USUAL = {
    model_type: name
    for name, model_types in {
        "GPT2Tokenizer": "gpt2 gpt_neo gptj codegen dbrx opt phi starcoder2",
        "GPTNeoXTokenizer": "gpt_neox mamba mamba2 mpt olmo olmoe rwkv",
        "Qwen2Tokenizer": "qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next",
        "GemmaTokenizer": "gemma gemma2 gemma3 gemma3_text",
        "RobertaTokenizer": "roberta bart",
        "BertTokenizer": "bert distilbert electra",
        "T5Tokenizer": "t5",
        "XLMRobertaTokenizer": "xlm-roberta",
    }.items()
    for model_type in model_types.split()
}
# For these model types, transformers overrules the class that a folder names.
_OVERRULED = dict.fromkeys(("mistral", "ministral", "mixtral", "phi3", "olmo2", "olmo3", "granite"), GENERIC)
_OVERRULED |= dict.fromkeys(("granitemoe", "gpt_bigcode", "stablelm", "jamba", "nemotron", "modernbert"), GENERIC)
_OVERRULED["qwen2"] = "Qwen2Tokenizer"


def class_name(named: str | None, model_type: str | None, backend: Any) -> str:
    """The class that AutoTokenizer chooses."""
    name = (named or "").removesuffix("Fast")
    name = _OVERRULED.get(model_type or "") or _ALIASES.get(name, name) or _USUAL.get(model_type or "", GENERIC)
    is_byte_level = "ByteLevel" in repr((backend.pre_tokenizer, backend.decoder, backend.post_processor))
    return GENERIC if name == "LlamaTokenizer" and is_byte_level else name


def with_defaults(name: str, settings: Settings) -> Settings:
    defaults: Settings = {f"{role}_token": token for role, token in CLASSES[name].tokens.items()}
    if name == "T5Tokenizer":
        defaults["additional_special_tokens"] = [f"<extra_id_{n}>" for n in range(settings.get("extra_ids", 100))]
    return defaults | settings


def impose(chosen: TokenizerClass, settings: Settings, backend: Any) -> list[str]:
    """Returns the parts that changed. Those that work the same are left, so that the digest stays too."""
    changed = []
    for part, ours in zip(("normalizer", "pre_tokenizer", "decoder"), chosen.pipeline(settings, backend)):
        if _behaviour(ours) != _behaviour(getattr(backend, part)):
            setattr(backend, part, ours)
            changed.append(part)
    for option, value in chosen.options.items():
        if (getattr(backend.model, option) or None) != (value or None):
            setattr(backend.model, option, value)
            changed.append(option)
    return changed


def _behaviour(part: Any) -> Any:
    """A part's description, less what bears on offsets alone."""
    if isinstance(part, decoders.ByteLevel):
        return "ByteLevel"
    return part is not None and json.loads(part.__getstate__(), object_hook=lambda each: each | {"trim_offsets": None})
