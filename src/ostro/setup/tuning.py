"""Resolves what `auto` makes of the precision, the compiler, the micro-batch and the kernels.

They follow from the hardware and the size of a step. They decide the bits, so neither the length of a run nor the
number of its ranks has a say. A kernel is the first of the table's back ends to pass its check against the reference.
"""

import gc
import logging
import math
import os
from typing import Any

from ostro.config.recipe import OPERATIONS, Operation, Recipe, ResolvedRecipe, RuntimeSection
from ostro.errors import InputError, RankFailure, RunError
from ostro.model import cost
from ostro.ops.plan import BACKENDS, Hardware, Plan, candidates, cxx_compiler, lacking, runnable
from ostro.parallel.estimate import COMFORTABLE, activations_of_one_sequence
from ostro.progress import if_slow
from ostro.runtime import machine
from ostro.runtime.launch import launch_workers

log = logging.getLogger("ostro")


# In a CPU's step, for bf16 and the compiler. There they halve its time; at 1e9 they gain nothing.
MIN_TUNED_FLOPS = 1e10
CPU_MICRO_BATCH = 2**24  # its tokens x layers x width, which its activations are proportional to
MAX_TOKENS = {"cpu": 2**11, "cuda": 2**15}  # in a micro-batch. More gain nothing, and leave fewer for ranks to share.
SHARES = {"cpu": 2, "cuda": 8}  # the fewest micro-batches that a step is cut into
GPU_SHARE = 0.8  # of its memory, for what can be estimated. The rest is for logits, libraries and fragments.
STATE_BYTES = 30  # for each parameter: weight, copy, moments, exact sum, a pass's gradient and a probe's copy
Named = str | Plan  # `runtime.kernels` as written
Choices = dict[Operation, list[str]]  # for each operation, the back ends to try


def local_hardware(recipe: Recipe) -> Hardware:
    device = "cpu" if recipe.runtime.device == "cpu" or not machine.gpus() else "cuda"
    if recipe.runtime.device == "cuda" and device == "cpu":
        raise InputError("runtime.device is cuda, but torch sees no GPU here.")
    flags = frozenset(machine.cpu_info().get("flags", "").split())
    return Hardware(device, machine.memory(device), machine.capability() if device == "cuda" else None, flags)


def _step_flops(recipe: Recipe) -> int:
    return recipe.train.batch_size * (
        cost.sequence_cost(recipe.model, recipe.data.seq_len).flops + recipe.train.demands.flops
    )


def precision(recipe: Recipe, hardware: Hardware) -> str:
    if recipe.runtime.arithmetic == "portable":
        return "fp32"
    if hardware.device == "cuda":
        return "fp16" if hardware.capability and hardware.capability < (8, 0) else "bf16"
    has_instructions = bool(hardware.cpu_flags & {"avx512_bf16", "amx_bf16"})
    return "bf16" if has_instructions and _step_flops(recipe) >= MIN_TUNED_FLOPS else "fp32"


def compiles(recipe: Recipe, hardware: Hardware) -> bool:
    if recipe.runtime.arithmetic == "portable" or recipe.train.demands.reads != "text":  # whose rows vary in length
        return False
    return hardware.device == "cuda" or (bool(cxx_compiler()) and _step_flops(recipe) >= MIN_TUNED_FLOPS)


def micro_batch_size(recipe: ResolvedRecipe, hardware: Hardware) -> int:
    """Return the largest micro-batch that fits the device and still leaves some for a few processes to share."""
    model, length = recipe.model, recipe.data.seq_len
    if hardware.device == "cuda":
        memory = round(hardware.memory / 2**32) * 2**32  # so that cards of one kind agree whatever drivers reserve
        state = min(STATE_BYTES * cost.parameters(model) / recipe.parallel.model_parts, COMFORTABLE * memory)
        state += min(3 * recipe.train.demands.frozen_parameters, (GPU_SHARE - COMFORTABLE) * memory / 2)
        fitting = int(GPU_SHARE * memory - state) // activations_of_one_sequence(recipe)
    else:
        fitting = CPU_MICRO_BATCH // (length * model.layers * model.width * recipe.train.demands.rows)
    shared = recipe.train.batch_size // SHARES[hardware.device]
    largest = max(1, min(fitting, shared, MAX_TOKENS[hardware.device] // length))
    common = math.gcd(*recipe.train.batch_sizes)
    return max(size for size in range(1, largest + 1) if common % size == 0)


def _named(given: Named, recipe: ResolvedRecipe, hardware: Hardware) -> Plan:
    if given == "reference":
        found = {operation: runnable(operation, recipe, hardware) for operation in OPERATIONS}
        return {operation: "reference" if "reference" in names else names[-1] for operation, names in found.items()}
    return {operation: name for operation, name in given.items() if name != "auto"} if isinstance(given, dict) else {}


def with_plan(
    recipe: ResolvedRecipe, hardware: Hardware, given: Named = "auto", kept: Plan | None = None
) -> ResolvedRecipe:
    """Fill in the table's first choices, unchecked. That will do for an estimate."""
    first = {operation: candidates(operation, recipe, hardware)[0] for operation in OPERATIONS}
    return recipe.with_values({"runtime.kernels": first | (kept or {}) | _named(given, recipe, hardware)})


def with_checked_plan(
    recipe: ResolvedRecipe, given: RuntimeSection, parent: ResolvedRecipe | None = None
) -> ResolvedRecipe:
    """Resolve the kernels of a run that begins. A fork keeps its parent's, unless the table now has others for it."""
    hardware = local_hardware(recipe)
    named = _named(given.kernels, recipe, hardware)
    if missing := _missing(named, recipe, "Leave it out, or set runtime.kernels=auto."):
        raise InputError(missing)
    choices: Choices = {operation: candidates(operation, recipe, hardware) for operation in OPERATIONS}
    asks_anew = given.kernels == "auto" and "kernels" in given.model_fields_set
    if parent and not asks_anew:
        for operation, name in parent.runtime.kernels.items():
            is_same_case = choices[operation] == candidates(operation, parent, hardware)
            if is_same_case and name in runnable(operation, recipe, hardware):
                choices[operation] = list(dict.fromkeys([name, *choices[operation]]))
    choices |= {operation: [name] for operation, name in named.items()}
    plan = {}
    for operation, faults in _faults(recipe, choices).items():
        names = choices[operation]
        if len(faults) == len(names):
            raise InputError(f"The {operation} kernel {names[-1]} {faults[-1]}. Choose another in runtime.kernels.")
        for name, fault in zip(names, faults):
            log.warning("The %s kernel %s %s, so the run takes the next.", operation, name, fault)
        plan[operation] = names[len(faults)]
    return recipe.with_values({"runtime.kernels": plan})


def with_plain_kernels(recipe: ResolvedRecipe) -> ResolvedRecipe:
    """Switch to no compiler and kernels that run anywhere, for work whose bits need not be the run's."""
    eager = recipe.with_values({"runtime.compile": False})
    return with_plan(eager, Hardware(recipe.runtime.device, 0))


def _missing(plan: Plan, recipe: ResolvedRecipe, advice: str) -> str | None:
    hardware = local_hardware(recipe)
    for operation, name in plan.items():
        if need := lacking(operation, name, recipe, hardware):
            return f"runtime.kernels.{operation}={name} needs {need}. {advice}"
    return None


def missing_for_kernels(recipe: ResolvedRecipe) -> str | None:
    """Say what keeps this machine from training with a resolved recipe's kernels, if anything does."""
    advice = "The run's bits depend on it. Go on where that is so, or in a fork, which takes the kernels that are here."
    return _missing(recipe.runtime.kernels, recipe, advice)


def _faults(recipe: ResolvedRecipe, choices: Choices) -> Choices:
    if recipe.runtime.arithmetic == "portable" or (
        recipe.runtime.device == "cpu" and all(BACKENDS[key][names[0]].is_plain for key, names in choices.items())
    ):
        return {operation: [] for operation in choices}
    arguments: dict[str, Any] = {"recipe": recipe.plain(), "choices": choices}
    with if_slow("Checking the kernels against their references."):
        if recipe.runtime.device == "cpu" or machine.gpus() == 1 or "RANK" in os.environ:
            return find_faults(None, **arguments)
        try:  # a launcher must hold nothing on a card, which its first rank may need all to itself
            return launch_workers(find_faults, arguments, [0])
        except RankFailure as failure:
            raise RunError(f"A kernel crashed in its check. Name others in runtime.kernels. {failure}") from None


def find_faults(_: object, recipe: Any, choices: Choices) -> Choices:
    """For each operation, say what is wrong with each back end before the first sound one."""
    import torch

    from ostro.ops.check import examine
    from ostro.runtime.determinism import repeatable
    from ostro.runtime.world import World

    resolved = ResolvedRecipe.model_validate(recipe)
    device = World().device(resolved.runtime.device)
    faults: Choices = {operation: [] for operation in choices}
    with repeatable(device, resolved.runtime.threads):
        for operation, names in choices.items():
            for name in names:
                if not (fault := examine(operation, name, resolved, device).fault):
                    break
                faults[operation].append(fault)
        gc.collect()  # the compiler's traces hold on to the tensors
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return faults
