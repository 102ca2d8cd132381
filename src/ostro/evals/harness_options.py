"""What a task's `generation_kwargs` mean to lm-eval's own transformers back end."""

from dataclasses import dataclass
from typing import Any

from ostro.errors import InputError
from ostro.evals.generation import Sampling
from ostro.hf.generation_config import IDLE, NEUTRAL, as_list

_LENGTHS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # the first that is given counts
_OBEYED = {"until", "do_sample", "max_length", *_LENGTHS, *Sampling.model_fields}
_ONLY_IN_SAMPLING = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")
USUAL_LENGTH = 256
USUAL_TOP_K = 50


@dataclass(frozen=True)
class GenerationOptions:
    sampling: Sampling
    until: list[str]
    prompt_room: int  # a longer prompt loses its first tokens
    new_tokens: int
    max_length: int | None  # of the prompt and the new tokens together, in place of `new_tokens`


def read_options(task: dict[str, Any], model: dict[str, Any], window: int) -> GenerationOptions:
    """The model's own generation settings fill in what the task leaves open."""
    try:
        length = int(next((task[key] for key in _LENGTHS if task.get(key) is not None), USUAL_LENGTH))
        temperature = float(task.get("temperature", 0.0))
        # transformers lets the model's max_new_tokens win over the length that lm-eval asks for.
        own_length = model.get("max_new_tokens")
        new_tokens = length if own_length is None else int(own_length)
        max_length = int(task["max_length"]) if "max_length" in task and own_length is None else None
    except (TypeError, ValueError) as error:
        raise InputError(f"A length or the temperature in generation_kwargs is not a number: {error}.") from None
    if not 0 < length < window:
        raise InputError(
            f"The task generates up to {length} tokens, and the window of {window} must also hold a prompt. "
            f"Set max_gen_toks in its generation_kwargs to between 1 and {window - 1}."
        )
    samples = temperature > 0 if task.get("do_sample") is None else task["do_sample"]
    if not isinstance(samples, bool) or (samples and temperature == 0):
        raise InputError("In generation_kwargs, do_sample is false, or else true with a temperature above 0.")
    until = as_list(task.get("until"))
    if not all(isinstance(stop, str) for stop in until):
        raise InputError(f"In generation_kwargs, until is a list of texts, not {until!r}. Put each in quotes.")
    settings = {"top_k": USUAL_TOP_K} | {key: value for key, value in model.items() if key in NEUTRAL} | task
    for key, value in settings.items():
        idle = key in IDLE or (key in _ONLY_IN_SAMPLING and not samples)
        if key not in _OBEYED and not idle and (key not in NEUTRAL or value not in (None, [], NEUTRAL[key])):
            place = "The task's generation_kwargs" if key in task else "The model's generation settings"
            fix = f"Set it to {NEUTRAL[key]} in the task" if key in NEUTRAL else "Leave it out"
            raise InputError(
                f"{place} have {key} = {value!r}, which Ostro does not implement. "
                f"{fix.replace('None', 'null')}, or run lm-eval on an export."
            )
    if not samples:
        settings |= dict.fromkeys(("top_k", "top_p", "min_p"))
    sampling = Sampling.of(settings | {"temperature": temperature if samples else 0.0})
    return GenerationOptions(sampling, until, window - length, new_tokens, max_length)
