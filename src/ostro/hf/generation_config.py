"""The generation settings of a Hugging Face model."""

from typing import Any

from ostro.data.tokenizer import Tokenizer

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
# Those that cannot: they are for beam search, for padding, or for speed.
IDLE = """early_stopping length_penalty diversity_penalty renormalize_logits remove_invalid_values pad_token_id
    bos_token_id decoder_start_token_id use_cache cache_implementation low_memory""".split()  # noqa: SIM905


def generation_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    """Those of the model that a tokenizer came with. config.json counts only where there is no file for them."""
    if "generation_config.json" in tokenizer.model_files:
        return with_end_of_turn(tokenizer.model_config("generation_config.json"), tokenizer)
    return with_end_of_turn(settings_in(tokenizer.model_config("config.json")), tokenizer)


def with_end_of_turn(settings: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """A model that has been trained on conversations also stops at the end of its turn."""
    ends = as_list(settings.get("eos_token_id"))
    if tokenizer.end_of_turn_id in (None, *ends):
        return settings
    return settings | {"eos_token_id": [*ends, tokenizer.end_of_turn_id]}


def settings_in(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key in (*NEUTRAL, *IDLE) and value is not None}


def as_list(ids: Any) -> list[Any]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]
