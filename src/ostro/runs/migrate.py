"""Brings what earlier releases stored up to today's form, in memory."""

import hashlib
from pathlib import Path
from typing import cast

from ostro.config.recipe import R, ResolvedRecipe
from ostro.data.tokenizer import Tokenizer
from ostro.ops.plan import Plan, gains_from_a_compiled_loss, is_long_and_masked


def with_kernels(recipe: R, folder_format: int) -> R:
    """Give a recipe from before format 3 the kernels that its release computed with."""
    if "kernels" in recipe.runtime.model_fields_set:
        return recipe
    kernels = _kernels(cast(ResolvedRecipe, recipe), folder_format)  # an edited recipe.yaml was a resolved one too
    runtime = recipe.runtime.model_copy(update={"kernels": kernels})
    return recipe.model_copy(update={"runtime": runtime})


def _kernels(recipe: ResolvedRecipe, folder_format: int) -> Plan:
    model, compiled, on_gpu = recipe.model, recipe.runtime.compile, recipe.runtime.device == "cuda"
    plan: Plan = {"attention": "sdpa", "linear": "reference", "cross_entropy": "chunked"}
    plan |= {"grouped_matmul": "loop", "gradient_sum": "reference", "update": "fused"}
    if recipe.runtime.arithmetic == "portable":
        return plan | dict.fromkeys(("attention", "linear", "cross_entropy"), "portable")
    if model.is_built_in and not model.dropout_of("attention"):
        if on_gpu and compiled and model.head_size >= 16:
            plan["attention"] = "flex-for-masks"
        elif not on_gpu and is_long_and_masked(recipe) and folder_format > 1:
            plan["attention"] = "blocked"
    if compiled and gains_from_a_compiled_loss(recipe):
        plan["cross_entropy"] = "compiled"
    if on_gpu and compiled:
        plan["gradient_sum"] = "compiled"
    if on_gpu and model.experts and recipe.train.precision == "bf16" and model.width % 8 == model.expert_width % 8 == 0:
        plan["grouped_matmul"] = "torch"
    return plan


def format_1_digest(tokenizer: Tokenizer, folder: Path) -> str:
    """Hash a tokenizer as format 1 did: by its file's text, which a later `tokenizers` may write differently."""
    text = f"{tokenizer.eos_id} {tokenizer.bos_id} ".encode() + (folder / "tokenizer.json").read_bytes()
    return hashlib.sha256(text).hexdigest()
