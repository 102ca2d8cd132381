"""What `auto` makes of the precision, the compiler and the micro-batch, from the hardware and the size of a step.

Neither the length of a run nor the number of its ranks has a say, since all three decide the bits.
"""

import math

from ostro.config.recipe import Recipe
from ostro.errors import InputError
from ostro.model import cost
from ostro.ops.plan import Hardware, cxx_compiler
from ostro.parallel.memory import COMFORTABLE, activations_of_one_sequence
from ostro.runtime import machine

MIN_TUNED_FLOPS = (
    1e10  # in a CPU's step, for bf16 and the compiler. There they halve its time; at 1e9 they gain nothing.
)
CPU_MICRO_BATCH = 2**24  # its tokens x layers x width, which its activations are proportional to
MAX_TOKENS = {"cpu": 2**11, "cuda": 2**15}  # in a micro-batch. More gain nothing, and leave fewer for ranks to share.
SHARES = {"cpu": 2, "cuda": 8}  # the fewest micro-batches that a step is cut into
GPU_SHARE = 0.8  # of its memory, for what can be estimated. The rest is for logits, libraries and fragments.
STATE_BYTES = 30  # for each parameter: weight, copy, moments, exact sum, a pass's gradient and a probe's copy


def local_hardware(recipe: Recipe) -> Hardware:
    device = "cpu" if recipe.runtime.device == "cpu" or not machine.gpus() else "cuda"
    if recipe.runtime.device == "cuda" and device == "cpu":
        raise InputError("runtime.device is cuda, but torch sees no GPU here.")
    flags = frozenset(machine.cpu_info().get("flags", "").split())
    return Hardware(device, machine.memory(device), machine.capability() if device == "cuda" else None, flags)


def _step_flops(recipe: Recipe) -> int:
    return recipe.train.batch_size * cost.sequence_cost(recipe.model, recipe.data.seq_len).flops


def precision(recipe: Recipe, hardware: Hardware) -> str:
    if recipe.runtime.arithmetic == "portable":
        return "fp32"
    if hardware.device == "cuda":
        return "fp16" if hardware.capability and hardware.capability < (8, 0) else "bf16"
    has_instructions = bool(hardware.cpu_flags & {"avx512_bf16", "amx_bf16"})
    return "bf16" if has_instructions and _step_flops(recipe) >= MIN_TUNED_FLOPS else "fp32"


def compiles(recipe: Recipe, hardware: Hardware) -> bool:
    if recipe.runtime.arithmetic == "portable":
        return False
    return hardware.device == "cuda" or (bool(cxx_compiler()) and _step_flops(recipe) >= MIN_TUNED_FLOPS)


def micro_batch_size(recipe: Recipe, hardware: Hardware) -> int:
    """Return the largest that fits the device and still leaves micro-batches for a few processes to share."""
    model, length = recipe.model, recipe.data.seq_len
    if hardware.device == "cuda":
        memory = round(hardware.memory / 2**32) * 2**32  # so that cards of one kind agree whatever drivers reserve
        state = min(STATE_BYTES * cost.parameters(model) / recipe.parallel.model_parts, COMFORTABLE * memory)
        fitting = int(GPU_SHARE * memory - state) // activations_of_one_sequence(recipe)
    else:
        fitting = CPU_MICRO_BATCH // (length * model.layers * model.width)
    shared = recipe.train.batch_size // SHARES[hardware.device]
    largest = max(1, min(fitting, shared, MAX_TOKENS[hardware.device] // length))
    common = math.gcd(*recipe.train.batch_sizes)
    return max(size for size in range(1, largest + 1) if common % size == 0)
