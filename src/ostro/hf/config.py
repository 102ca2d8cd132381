"""Reads a Hugging Face model's config.json and generation settings."""

import re
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from ostro.config.architecture import yarn_gain
from ostro.data.tokenizer import Tokenizer
from ostro.errors import InputError

# The keys of transformers' GenerationConfig that can change an answer, each with the value at which it does not.
NEUTRAL: dict[str, Any] = {
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "do_sample": False,
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}
NEUTRAL |= dict.fromkeys(
    """max_length max_new_tokens max_time stop_strings top_h bad_words_ids force_words_ids constraints sequence_bias
    forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty suppress_tokens begin_suppress_tokens
    dola_layers watermarking_config eos_token_id""".split()  # noqa: SIM905
)
# The keys that cannot: they are for beam search, for padding, or for speed.
IDLE = """early_stopping length_penalty diversity_penalty renormalize_logits remove_invalid_values pad_token_id
    bos_token_id decoder_start_token_id use_cache cache_implementation low_memory""".split()  # noqa: SIM905

T = TypeVar("T")
REQUIRED: Any = object()
# Keys that do not bear on the logits: notes, generation settings, other heads, and ways to run.
_INERT = """_* architectures transformers_version dtype torch_dtype *_token_id attn_implementation
    pretraining_tp tokenizer_class task_specific_params summary_* classifier_dropout id2label label2id num_labels
    problem_type output_* return_dict return_dict_in_generate is_decoder n_ctx is_llama_config sliding_window_size
    unsloth_* transformers.js_config name_or_path predict_special_tokens chunk_size_feed_forward auto_map
    custom_pipelines max_sequence_length max_seq_len max_seq_length model_max_length finetuning_task prefix
    torchscript use_bfloat16 tf_legacy_loss use_flash_attn use_flash_attention* model_name license
    attention_softmax_in_fp32 gradient_checkpointing""".split()  # noqa: SIM905
_INERT += [*NEUTRAL, *IDLE]


def generation_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the generation settings of a tokenizer's model, from generation_config.json or else config.json."""
    if "generation_config.json" in tokenizer.model_files:
        return with_end_of_turn(tokenizer.model_config("generation_config.json"), tokenizer)
    return with_end_of_turn(settings_in(tokenizer.model_config("config.json")), tokenizer)


def with_end_of_turn(settings: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """Add the end-of-turn tokens to `eos_token_id`, for a model that has been trained on conversations."""
    ends = as_list(settings.get("eos_token_id"))
    more = [token for token in dict.fromkeys(tokenizer.end_of_turn_ids) if token not in ends]
    return settings | {"eos_token_id": [*ends, *more]} if more else settings


def settings_in(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key in (*NEUTRAL, *IDLE) and value is not None}


def as_list(ids: Any) -> list[Any]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _may_read(model_type: str, key: str) -> bool:
    """Search the source of transformers' class for a key, without importing it. If it is not installed, it may."""
    spec = find_spec("transformers")
    if not (spec and spec.origin):
        return True
    home, name = Path(spec.origin).parent, re.escape(key)
    shared = [
        home / f"{stem}.py"
        for stem in ("modeling_rope_utils", "masking_utils", "modeling_utils", "configuration_utils")
    ]
    own = [
        file
        for kind in ("modeling", "configuration")
        for file in home.glob(f"models/{model_type.removesuffix('_text')}/{kind}_*.py")
    ]
    in_own = rf"""(?m)(config|self)\.{name}\b|["']{name}["']|^    {name}: """
    in_shared = rf"""config\.{name}\b|(config|self|config_dict), ["']{name}["']"""
    found = ((in_own if file in own else in_shared, file) for file in (*own, *shared) if file.exists())
    return not own or any(re.search(pattern, file.read_text("utf-8")) for pattern, file in found)


class Config:
    """Reads a config.json key by key, so that whatever was not understood can be refused by name."""

    def __init__(self, values: dict[str, Any], origin: str) -> None:
        self._values = values
        self._origin = origin
        self._taken = set[str]()

    def take(self, key: str, default: Any = REQUIRED) -> Any:
        """Read a key and check its type: a positive number if it has no default, else its default's type or null."""
        self._taken.add(key)
        if key not in self._values and default is REQUIRED:
            raise InputError(f"{self._origin} has no {key}.")
        value = self._values.get(key, default)
        if default is REQUIRED:
            fits = type(value) in (int, float) and value > 0
            kind = "a number above 0"
        elif isinstance(default, bool):
            fits = isinstance(value, bool | None)
            kind = "true or false"
        elif isinstance(default, int) and default > 0:
            fits = value is None or (type(value) is int and value > 0)
            kind = "a whole number above 0"
        elif isinstance(default, int | float):
            fits = value is None or type(value) in (int, float)
            kind = "a number"
        else:
            fits = value is None or default is None or isinstance(value, type(default))
            kind = type(default).__name__
        if not fits:
            raise InputError(f"{self._origin} has {key} = {repr(value)[:80]}, where {kind} belongs.")
        return value

    def choose(self, key: str, default: str | None, choices: dict[str, T]) -> T:
        name = self.take(key, None) or default
        if not isinstance(name, str) or name not in choices:
            raise self._refusal(key, name, f"It implements {', '.join(choices)}.")
        return choices[name]

    def rope(self, fraction: float, neox: bool = False) -> dict[str, Any]:
        """Read the RoPE settings, from transformers 5's `rope_parameters` or version 4's separate keys."""
        base = self.take("rotary_emb_base" if neox else "rope_theta", 10000.0)
        stated = self.take("rotary_pct" if neox else "partial_rotary_factor", fraction)
        fraction = fraction if stated is None else stated
        newer, older = self.take("rope_parameters", {}), self.take("rope_scaling", {})
        rope = Config(older or newer or {}, f"{self._origin} (RoPE scaling)")
        values = {
            "rope_base": rope.take("rope_theta", base),
            "rope_fraction": rope.take("partial_rotary_factor", fraction),
        }
        if scaling := rope._scaling(self.take("max_position_embeddings", None)):
            values["rope_scaling"] = scaling
        # GPT-NeoX ignores the other families' keys, and `rope_scaling` hides all of `rope_parameters`.
        ignored = {key: self.take(key, None) for key in ("rope_theta", "partial_rotary_factor") if neox}
        ignored |= (newer or {}) if older else {}
        for key, ours in (("rope_theta", "rope_base"), ("partial_rotary_factor", "rope_fraction")):
            if ignored.get(key) not in (None, values[ours]):
                raise InputError(
                    f"{self._origin} has {key} = {ignored[key]}, but by its other keys transformers takes "
                    f"{values[ours]}. State it once, in rope_parameters, with no rope_scaling beside it."
                )
        rope.refuse_the_rest()
        return values

    def _scaling(self, context: int | None) -> dict[str, Any] | None:
        kinds = {kind: kind for kind in ("default", "linear", "llama3", "yarn")}
        kind = self.choose("rope_type", self.take("type", "default"), kinds)
        if kind == "default":
            return None
        scaling = {"kind": kind, "factor": self.take("factor")}
        if kind != "linear":
            scaling["original_context"] = self.take("original_max_position_embeddings", context)
        if kind == "llama3":
            scaling |= {key: self.take(key) for key in ("low_freq_factor", "high_freq_factor")}
        if kind == "yarn":
            scaling |= {key: self.take(key, usual) or usual for key, usual in (("beta_fast", 32.0), ("beta_slow", 1.0))}
            scaling["truncate"] = bool(self.take("truncate", True))
            gain = self.take("attention_factor", None)
            slopes = [self.take(f"mscale{end}", 0.0) for end in ("", "_all_dim")]
            if gain is None and all(slopes):
                gain = yarn_gain(scaling["factor"], slopes[0]) / yarn_gain(scaling["factor"], slopes[1])
            scaling["attention_factor"] = gain
        return scaling

    def rope_by_layer_type(self, local_base: float) -> dict[str, Any]:
        """Read RoPE for Gemma 3 and OLMo 3, whose `rope_theta` and `rope_scaling` apply to global layers alone."""
        stated = Config(self.take("rope_parameters", {}) or {}, f"{self._origin} (rope_parameters)")
        context = self.take("max_position_embeddings", None)
        found = []
        for kind, base, older in (
            ("full_attention", self.take("rope_theta"), self.take("rope_scaling", {})),
            ("sliding_attention", local_base, None),
        ):
            values = (stated.take(kind, {}) or {}) | (older or {})
            values.pop("truncate", None)  # which transformers does not look for here
            if values.get("rope_type") == "default":
                values.pop("type", None)
            rope = Config(values, f"{self._origin} (RoPE of {kind})")
            found.append({"rope_base": rope.take("rope_theta", base), "rope_scaling": rope._scaling(context)})
            rope.refuse_the_rest()
        stated.refuse_the_rest()
        full, local = found
        if local != full and local["rope_scaling"]:
            raise self._refusal("rope_parameters", local, "Local layers are scaled as the others are, or not at all.")
        return full | {"rope_local_base": None if local == full else local["rope_base"]}

    def rope_of_whole_heads(self) -> dict[str, Any]:
        values = self.rope(1.0)
        if (fraction := values["rope_fraction"]) != 1:
            raise self._refusal("partial_rotary_factor", fraction, "This family rotates whole heads.")
        return values

    def whole_numbers(self, key: str) -> list[int]:
        if not all(isinstance(each, int) for each in self.take(key, []) or []):
            raise InputError(f"{self._origin} has {key} = {str(self._values[key])[:80]}, where whole numbers belong.")
        return self.take(key, []) or []

    def refuse(self, key: str, advice: str) -> InputError:
        return self._refusal(key, self._values.get(key), advice)

    def local_layers(self, default: T) -> T | list[int]:
        if not (kinds := self.take("layer_types", [])):
            return default
        if len(kinds) != (layers := self.take("num_hidden_layers")):
            raise InputError(f"{self._origin} has {len(kinds)} layer_types for {layers} layers.")
        if strange := [kind for kind in kinds if kind not in ("sliding_attention", "full_attention")]:
            raise self._refusal("layer_types", strange[0], "It implements sliding_attention and full_attention.")
        return [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]

    def without_local_layers(self) -> dict[str, Any]:
        if self.local_layers([]):
            raise self._refusal("layer_types", "sliding_attention", "This config has no sliding window.")
        return {"window_layers": "all"}

    def refuse_the_rest(self, model_type: str | None = None) -> None:
        """Refuse any key that has not been read, unless it is off, leaves the logits alone, or is idle in its class."""
        if self.take("is_causal", True) is False:
            raise self._refusal("is_causal", False, "Its attention is always causal.")
        for key, value in self._values.items():
            if value and key not in self._taken and not any(fnmatchcase(key, pattern) for pattern in _INERT):
                if model_type and not _may_read(model_type, key):
                    continue
                raise self._refusal(key, value, "If it does not change the mathematics, remove it from a copy.")

    def _refusal(self, key: str, value: Any, advice: str) -> InputError:
        return InputError(f"{self._origin} has {key} = {str(value)[:80]}, which Ostro does not implement. {advice}")
