"""Bytes that a step reads and writes on a GPU outside matmuls and attention. It needs no GPU, and runs nothing.

The step is traced at full size on tensors that have only shapes, with its compiled parts scheduled for an H100. A
kernel counts each of its inputs and outputs once, as if nothing stayed in a cache from one kernel to the next.
"""

import sys
import tempfile
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.common import run_function, show

RECIPES: dict[str, dict[str, Any]] = {"gpt2-small": {"model.dropout": 0}, "llama-1b": {}}
NOT_COUNTED = ("mm", "attention", "matmul", "empty")  # parts of operators' names
GATHERS = ("embedding", "gather", "index_select", "index_add_")  # which touch only some rows of their first argument


def count(name: str, folder: str) -> dict[str, float]:
    """Return the bytes for each token, by part."""
    from tests.pretend_gpu.process import install_compiler

    install_compiler(Path(folder, "kernels"))
    import torch
    from torch._inductor.scheduler import Scheduler
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    from ostro.runs.folder import RunFolder
    from ostro.runtime.determinism import repeatable
    from ostro.runtime.world import World
    from ostro.train.trainer import Trainer
    from tests.pretend_gpu import codegen

    moved, scheduled, is_quiet = Counter[str](), list[int](), [False]

    class Eager(TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **kwargs or {})
            kind = operator.__name__.partition(".")[0]
            if (
                is_quiet[0]
                or operator.is_view
                or operator.namespace != "aten"
                or any(part in kind for part in NOT_COUNTED)
            ):
                return result
            if kind in GATHERS:
                touched = [args[3]] * 3 if kind == "index_add_" else [result] * 2
            else:
                written = args[0] if kind.endswith("_") else result
                overwrites = any(part in kind for part in ("copy_", "zero_", "fill_", "new_")) and kind != "_to_copy"
                touched = [args[overwrites:], written, *(args[2:4] if "adamw" in kind else ())]
            moved["eager"] += sum(each.nbytes for each in tree_leaves(touched) if isinstance(each, torch.Tensor))
            return result

    def schedule(scheduler: Any) -> None:
        own = [node for node in scheduler.nodes if not (node.is_extern() or node.is_template())]
        scheduled.append(sum(node.get_read_write_buffers_sizes() for node in own))
        generate(scheduler)

    def build(function: str, graph: Any, inputs: Any, **options: Any) -> Any:
        run = build_graph(function, graph, inputs, **options)
        size = scheduled.pop()

        def counted(arguments: Any) -> Any:
            moved["blocks" if function == "forward" else "compiled"] += size
            is_quiet[0] = True
            results = run(arguments)
            is_quiet[0] = False
            return results

        counted._boxed_call = True  # type: ignore[attr-defined]
        return counted

    def measured(work: Any) -> Counter[str]:
        moved.clear()
        with Eager(), suppress(torch._subclasses.fake_tensor.DataDependentOutputException):  # a value's last read
            work()
        return moved.copy()

    generate, build_graph = Scheduler.codegen, codegen._build_graph
    recipe, batches = _resolved(name), RunFolder(f"{folder}/{name}").batches()
    with (
        patch.object(Scheduler, "codegen", schedule),
        patch.object(codegen, "_build_graph", build),
        patch.object(codegen.CachingAutotuner, "precompile", lambda *_, **__: None),
        repeatable(torch.device("cuda", 0), 1),
        codegen.building(),
    ):
        trainer = Trainer(recipe, batches, World())

        def rest() -> None:
            trainer.sums.gradient_norms()
            trainer.fingerprint(trainer._optimize(1e-3, 1.0))

        parts = [partial(trainer.forward_backward, trainer.batch(1), World().accumulation_steps(n)) for n in (1, 2)]
        for part in (parts[0], rest):  # which compiles
            measured(part)
        one, two, update = map(measured, (*parts, rest))
    passes = recipe.train.batch_size // recipe.train.micro_batch_size
    step = {key: one[key] + (passes - 1) * (two[key] - one[key]) for key in one}
    found = {"blocks": step.pop("blocks"), "head and gradient sum": sum(step.values()), "update": update.total()}
    tokens = recipe.train.batch_size * recipe.data.seq_len
    return {"micro-batch": recipe.train.micro_batch_size} | {key: size / tokens for key, size in found.items()}


def _resolved(name: str) -> Any:
    from ostro.config.loader import load_recipe
    from ostro.ops.plan import Hardware
    from ostro.setup.resolving import resolve, resolve_model

    recipe = resolve_model(load_recipe(name, RECIPES[name]), None)
    hardware = Hardware("cuda", 80 * 2**30, (9, 0))
    return resolve(recipe, hardware)


def begin(name: str, folder: str) -> None:
    """Make a run with the recipe's batches, of a tiny model."""
    from ostro import api

    small = {"model": {"layers": 1, "width": 8, "heads": 1, "kv_heads": 1, "vocab_size": 4096}, "eval.tasks": []}
    text = {"tokenizer": {"path": None, "train": {"vocab_size": 4096}}, "data.train": "builtin:python-stdlib"}
    plain = {"data.validation_fraction": 0.01, "runtime.compile": False, "train.precision": "fp32"}
    api.train(name, small | text | plain | {"run_dir": f"{folder}/{name}"}, nproc=1, stop_at=0)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or RECIPES:
            begin(name, folder)
            found = run_function("benchmarks.traffic:count", name, folder).result
            print(f"\n{name}, in micro-batches of {found.pop('micro-batch')}")
            show(
                ["", "kB for each token"],
                *([key, size / 1e3] for key, size in (found | {"all": sum(found.values())}).items()),
            )


if __name__ == "__main__":
    main()
