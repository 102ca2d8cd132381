"""Reads a config.json key by key, so that whatever was not understood can be refused by name."""

from fnmatch import fnmatchcase
from typing import Any, TypeVar

from ostro.errors import InputError

T = TypeVar("T")
_REQUIRED: Any = object()

# Keys that do not bear on the logits: notes, generation defaults, other heads, and ways to run.
_IDLE = """_* architectures transformers_version dtype torch_dtype *_token_id use_cache cache_implementation
    attn_implementation gradient_checkpointing pretraining_tp tokenizer_class task_specific_params summary_*
    classifier_dropout id2label label2id num_labels problem_type output_* return_dict is_decoder n_ctx
    is_llama_config sliding_window_size unsloth_* transformers.js_config max_length min_length do_sample
    temperature top_k top_p typical_p num_beams num_beam_groups num_return_sequences *_penalty name_or_path
    predict_special_tokens chunk_size_feed_forward""".split()  # noqa: SIM905


class Config:
    def __init__(self, values: dict[str, Any], origin: str) -> None:
        self._values, self._origin, self._taken = values, origin, set[str]()

    def take(self, key: str, default: Any = _REQUIRED) -> Any:
        self._taken.add(key)
        if key not in self._values and default is _REQUIRED:
            raise InputError(f"{self._origin} has no {key}.")
        return self._values.get(key, default)

    def choose(self, key: str, default: str | None, choices: dict[str, T]) -> T:
        name = self.take(key, None) or default
        if not isinstance(name, str) or name not in choices:
            raise self._refusal(key, name, f"It implements {', '.join(choices)}.")
        return choices[name]

    def rope(self, fraction: float) -> dict[str, Any]:
        """transformers 5 gathers under `rope_parameters` what version 4 spread over several keys."""
        base = self.take("rotary_emb_base", self.take("rope_theta", 10000.0))
        fraction = self.take("rotary_pct", self.take("partial_rotary_factor", fraction))
        gathered = (self.take("rope_parameters", None) or {}) | (self.take("rope_scaling", None) or {})
        rope = Config(gathered, f"{self._origin} (RoPE scaling)")
        values = {
            "rope_base": rope.take("rope_theta", base),
            "rope_fraction": rope.take("partial_rotary_factor", fraction),
        }
        kind = rope.choose("rope_type", rope.take("type", "default"), {k: k for k in ("default", "linear", "llama3")})
        if kind != "default":
            values["rope_scaling"] = {"kind": kind, "factor": rope.take("factor")}
        if kind == "llama3":
            values["rope_scaling"] |= {key: rope.take(key) for key in ("low_freq_factor", "high_freq_factor")}
            values["rope_scaling"]["original_context"] = rope.take("original_max_position_embeddings")
        rope.refuse_the_rest()
        return values

    def refuse_unless_whole_heads_rotate(self) -> None:
        if (fraction := self.rope(1.0)["rope_fraction"]) != 1:
            raise self._refusal("partial_rotary_factor", fraction, "This family rotates whole heads.")

    def local_layers(self, default: T) -> T | list[int]:
        if (kinds := self.take("layer_types", None)) is None:
            return default
        if strange := [kind for kind in kinds if kind not in ("sliding_attention", "full_attention")]:
            raise self._refusal("layer_types", strange[0], "It implements sliding_attention and full_attention.")
        return [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]

    def refuse_the_rest(self) -> None:
        """An unknown key that is switched off changes nothing."""
        for key, value in self._values.items():
            if value and key not in self._taken and not any(fnmatchcase(key, pattern) for pattern in _IDLE):
                raise self._refusal(key, value, "If it does not change the mathematics, remove it from a copy.")

    def _refusal(self, key: str, value: Any, advice: str) -> InputError:
        return InputError(f"{self._origin} has {key} = {str(value)[:80]}, which Ostro does not implement. {advice}")
