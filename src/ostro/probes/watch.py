"""Watches a model through hooks: statistics of its modules, and the first value that is not finite."""

import re
import runpy
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ostro.config.recipe import ProbesSection
from ostro.data.batches import Batch
from ostro.errors import InputError, nearest
from ostro.model.attention import Attend
from ostro.model.experts import TopK
from ostro.model.transformer import Transformer, working_modules
from ostro.ops.attention import AttentionMask
from ostro.ops.portable.functions import natively
from ostro.parallel.layout import Layout, Shard
from ostro.plugins.loading import refusing_patches
from ostro.probes.statistics import STATISTICS, Max, Mean
from ostro.runtime.world import World

Key = tuple[str, str, str]  # kind of tensor, module or parameter, statistic
Cells = dict[str, tuple[str, Any, float]]  # value's name -> (how it merges, total, weight)
# Watched whenever any activations are.
ROUTERS = {"blocks.*.mlp.router": ["expert_load"], "blocks.*.mlp.router.scores": ["router_entropy"]}


class Probes:
    """Attaches statistics to a model's modules by pattern, with hooks that exist only while they are wanted."""

    def __init__(self, model: Transformer, settings: ProbesSection, world: World, layout: Layout) -> None:
        for plugin in settings.plugins:
            _load_plugin(plugin, layout.device)
        self.settings = settings
        self.world = world
        self._tally = Tally()
        self._layout = layout
        self._modules = working_modules(model)
        self._sequence = model.sequence
        modules = layout.modules  # this rank may have only some of them
        self._activations = _select("activations", settings.activations, modules)
        if model.config.experts and self._activations:
            for name, statistics in _select("activations", ROUTERS, modules).items():
                self._activations[name] = list(dict.fromkeys(self._activations.get(name, []) + statistics))
        self._gradients = _select("gradients", settings.gradients, modules)
        self._parameters = _select("parameters", settings.parameters, layout.specs)
        self._real: Tensor | None = None  # which tokens of the micro-batch are not padding; None for all
        self._shape: tuple[int, ...] = ()  # of the micro-batch
        self._seen: set[str] = set()  # in this micro-batch; recomputation fires a hook a second time

    @contextmanager
    def attached(self) -> Iterator[Callable[[Batch], None]]:
        """Attach the hooks within the block, and yield a function to be shown each micro-batch before it runs."""
        with ExitStack() as hooks:
            for name in filter(self._modules.__contains__, self._activations | self._gradients):
                hooks.enter_context(self._modules[name].register_forward_hook(partial(self._on_output, name)))
            yield self._expect

    def watches(self, shard: Shard) -> bool:
        return bool(shard.counted) and shard.name in self._parameters

    def observe_parameter(self, shard: Shard, tensors: dict[str, Tensor]) -> None:
        for kind, tensor in tensors.items():
            rows = self._layout.whole_rows(shard, tensor)
            matrix = rows.flatten(1) if rows.dim() > 1 else rows[:, None]
            self._tally.add(kind, shard.name, self._parameters[shard.name], matrix)

    def collect(self) -> dict[str, Any]:
        """Return all that was seen since the last call, merged over the ranks, on the main rank."""
        records = self._tally.finish(self.world)
        for name, update in records.get("update", {}).items():
            if "moments" in update:
                weight = records["weight"][name]["moments"]["norm"]
                update["moments"]["ratio"] = update["moments"]["norm"] / weight if weight else None
        return records

    def _expect(self, batch: Batch) -> None:
        real = self._sequence.local_chunk(torch.from_numpy(batch.real))
        self._seen = set()
        self._shape = real.shape
        self._real = None if real.all() else real.flatten()

    def _on_output(self, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if name in self._seen:
            return
        self._seen.add(name)
        output = output[0] if isinstance(output, tuple) else output
        if not isinstance(output, Tensor) or isinstance(module, TopK):  # whose output is experts' numbers
            return
        if name in self._gradients and output.requires_grad:
            output.register_hook(partial(self._add, "activation_gradient", name, self._gradients[name]))
        if name in self._activations:
            seen = _largest_logits(module, *inputs) if isinstance(module, Attend) else output
            self._add("activation", name, self._activations[name], seen)

    def _add(self, kind: str, name: str, statistics: list[str], tensor: Tensor) -> None:
        tensor = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
        by_token = tensor.dim() > 2 and tensor.shape[:2] == self._shape  # within a plug-in, rows may be anything
        rows = tensor.flatten(0, 1).flatten(1) if by_token else torch.atleast_2d(tensor).flatten(0, -2)
        rows = self._layout.whole_output(name, rows)
        padded = self._real is not None and by_token and len(rows)
        self._tally.add(kind, name, statistics, rows[self._real] if padded else rows)


class Tally:
    """Accumulates statistics over micro-batches. Values stay on their device until `finish`."""

    def __init__(self) -> None:
        self._cells: dict[Key, Cells] = {}

    def add(self, kind: str, name: str, statistics: list[str], x: Tensor) -> None:
        if x.numel():
            for statistic in statistics:
                cells: Cells = {}
                with natively():
                    parts = STATISTICS[statistic].measure(x)
                for label, part in parts.items():
                    value = part.value if isinstance(part.value, Tensor) else torch.from_numpy(np.array(part.value))
                    value = value.double() if value.is_floating_point() else value.long()
                    weight = part.weight if isinstance(part, Mean) else 0
                    cells[label] = ("max" if isinstance(part, Max) else "sum", value * (weight or 1), weight)
                _merge(self._cells, (kind, name, statistic), cells, torch.maximum)

    def finish(self, world: World) -> dict[str, Any]:
        """Merge the ranks' values on the main rank, into kind -> name -> statistic -> its record.

        Histograms are also summed over layers, as `*`.
        """
        mine = [
            [key, {label: [how, total.tolist(), weight] for label, (how, total, weight) in cells.items()}]
            for key, cells in self._cells.items()
        ]
        self._cells = {}
        merged: dict[Key, Cells] = {}
        for (kind, name, statistic), listed in (entry for rank in world.gather_on_main(mine) for entry in rank):
            cells = {label: (how, np.array(total), weight) for label, (how, total, weight) in listed.items()}
            every_layer = re.sub(r"\.\d+", ".*", name) if statistic == "histogram" else name
            for each in dict.fromkeys([name, every_layer]):
                _merge(merged, (kind, each, statistic), cells, np.maximum)
        records: dict[str, Any] = {}
        with np.errstate(all="ignore"):
            for (kind, name, statistic), cells in merged.items():
                values = {label: total / weight if weight else total for label, (_, total, weight) in cells.items()}
                finished = STATISTICS[statistic].finish(values)
                record = {label: np.asarray(value).tolist() for label, value in finished.items()}
                records.setdefault(kind, {}).setdefault(name, {})[statistic] = record
        return records


def _merge(into: dict[Key, Cells], key: Key, cells: Cells, maximum: Any) -> None:
    held = into.setdefault(key, {})
    for label, (how, total, weight) in cells.items():
        if label in held:
            _, earlier, earlier_weight = held[label]
            total = maximum(earlier, total) if how == "max" else earlier + total
            weight = earlier_weight + weight
        held[label] = how, total, weight


@torch.no_grad()
def _largest_logits(attend: Attend, q: Tensor, k: Tensor, _: Tensor, mask: AttentionMask) -> Tensor:
    with torch.autocast(q.device.type, enabled=False):
        return attend.largest_scores(q, k, mask)


def _load_plugin(path: str, device: torch.device) -> None:
    """Load a file of statistics and dry-run them, so that they fail now and not hundreds of steps into the run."""
    if not Path(path).is_file():
        raise InputError(f"probes.plugins names {path}, which is not a file.")
    known = dict(STATISTICS)
    tally = Tally()
    try:
        with refusing_patches(path):
            runpy.run_path(path)
        added = [name for name, each in STATISTICS.items() if known.get(name) is not each]
        tally.add("trial", "", added, torch.ones(8, 8, device=device))
        tally.finish(World())
    except InputError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        raise InputError(
            f"The plugin {path} failed{f' at line {lines[-1]}' if lines else ''}: "
            f"{type(error).__name__}: {error}. A statistic takes a tensor, and returns "
            "a dictionary of Sum, Max or Mean."
        ) from error


def _select(key: str, patterns: dict[str, list[str]], names: Iterable[str]) -> dict[str, list[str]]:
    """Map each name that matches a pattern to the statistics that it gets."""
    chosen: dict[str, list[str]] = {}
    for pattern, statistics in patterns.items():
        if unknown := [name for name in statistics if name not in STATISTICS]:
            raise InputError(
                f"probes.{key} names the unknown statistic {unknown[0]}. There are: {', '.join(STATISTICS)}."
            )
        expression = re.escape(pattern).replace(r"\*\*", ".+").replace(r"\*", "[^.]*")
        matches = [name for name in names if re.fullmatch(expression, name)]
        if not matches and pattern not in ProbesSection.model_fields[key].default:  # a plug-in may lack those
            general = dict.fromkeys(re.sub(r"\.\d+", ".*", name) for name in names)
            raise InputError(
                f"probes.{key}: the pattern {pattern} matches nothing. Did you mean {nearest(pattern, general)}?"
            )
        for name in matches:
            chosen[name] = list(dict.fromkeys(chosen.get(name, []) + statistics))
    return chosen


class NonFiniteTracer:
    """Finds the first module whose output, or whose input's gradient, is NaN or infinite."""

    def __init__(self, model: Transformer) -> None:
        self._modules = working_modules(model)
        self._depth = list(model.blocks).index(model.layers[0])  # of this rank's stage in a pipeline
        self._calls = 0  # within the micro-batch; every micro-batch makes the same calls in the same order
        self._given_bad: set[str] = set()  # the modules whose outputs' gradients are not finite
        self._first: tuple[int, str, str] | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self._modules.items():
                hooks.enter_context(module.register_forward_hook(partial(self._forward, name)))
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
            yield

    def next_micro_batch(self) -> None:
        self._calls = 0
        self._given_bad = set()

    def first(self, world: World) -> tuple[str, str] | None:
        """Return the module and the direction of the first non-finite value, over all ranks."""
        backward = self._first is not None and self._first[2] == "backward"
        stage_order = backward, -self._depth if backward else self._depth  # all forward passes, then back again
        found = [(order, *first) for order, first in world.gather([stage_order, self._first]) if first]
        if not found:
            return None
        *_, name, direction = min(found)
        return name, direction

    def _enter(self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Replace a module's inputs by hooked views, which get the module's own part of their gradients.

        Under a module's backward hook, torch would not let an output be changed in place.
        """

        def watched(value: Any) -> Any:
            if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
                value = value.view_as(value)
                value.register_hook(partial(self._backward, name))
            return value

        return tuple(map(watched, args)), {key: watched(value) for key, value in kwargs.items()}

    def _forward(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        # A bad input that no module put out was made by the enclosing module, as a gate's product is.
        self._note(_finite(output), name if _finite(inputs) else name.rpartition(".")[0] or name, "forward")
        for each in output if isinstance(output, tuple) else (output,):
            if isinstance(each, Tensor) and each.requires_grad:
                each.register_hook(partial(self._given, name))

    def _given(self, name: str, d_output: Tensor) -> None:
        if not _finite(d_output):
            self._given_bad.add(name)

    def _backward(self, name: str, d_input: Tensor) -> None:
        at_fault = name.rpartition(".")[0] or "head" if name in self._given_bad else name
        self._note(_finite(d_input), at_fault, "backward")

    def _note(self, finite: bool, name: str, direction: str) -> None:
        self._calls += 1
        if not finite and (self._first is None or self._calls < self._first[0]):
            self._first = self._calls, name, direction


def _finite(values: Any) -> bool:
    values = values if isinstance(values, tuple) else (values,)
    return all(bool(value.isfinite().all()) for value in values if isinstance(value, Tensor))
