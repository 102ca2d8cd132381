"""One step of training, and the state that it changes."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import record_function

from ostro.config.recipe import Recipe, settled
from ostro.data.batches import Batch, TrainingBatches, phase_starts
from ostro.data.order import Window
from ostro.errors import InputError
from ostro.model.auxiliary import merge_rows
from ostro.model.loss import Objective
from ostro.model.weights import WeightSource, skeleton
from ostro.ops.kernels import compute_dtype, load
from ostro.ops.plan import plan_of
from ostro.ops.portable.mode import arithmetic_of
from ostro.optim.base import Saved
from ostro.optim.build import build_optimizer
from ostro.optim.schedules import learning_rate
from ostro.parallel.apply import choose_sharding, parallelize, use_compiled_blocks
from ostro.parallel.norms import ParameterSums, total_norm
from ostro.plugins.registry import bound
from ostro.progress import activity
from ostro.runtime.determinism import repeatable
from ostro.runtime.world import World, on_device, process_group_for
from ostro.seeds import derive_seed
from ostro.setup.checks import for_this_machine
from ostro.setup.ranks import fitted
from ostro.setup.tuning import missing_for_kernels, with_plain_kernels
from ostro.train.ema import MovingAverage
from ostro.train.guard import BEYOND_THE_SUM, Guard, attempt_of, lr_factor
from ostro.train.prefetch import CHECKSUMS, Prefetcher
from ostro.train.state import State, StepRecord

NO_TARGETS = "no targets"  # why a step is skipped whose data masks them all


class Trainer:
    """Takes a resolved recipe. Its weights are undefined until `begin` or `restore`."""

    def __init__(self, recipe: Recipe, batches: TrainingBatches, world: World) -> None:
        self.recipe = recipe
        self.batches = batches
        self.world = world
        self.device = world.device(recipe.runtime.device)
        self.steps = settled(recipe.train.steps)
        self.sharding = choose_sharding(recipe, world)
        size = settled(recipe.train.micro_batch_size)
        model = skeleton(recipe.model.architecture, compute_dtype(recipe.train.precision))
        compiled = recipe.runtime.compile is True
        self._lacks = missing_for_kernels(recipe)  # which matters only if it is to take a step
        kernels = load(plan_of(with_plain_kernels(recipe) if self._lacks else recipe))
        shape = size, recipe.data.seq_len
        self.layout = parallelize(model, world, self.device, self.sharding, compiled, shape, kernels)
        self.model = self.layout.model.eval()  # but for the length of `backpropagate`
        self.optimizer = build_optimizer(recipe, self.layout)
        self.ema = MovingAverage(self.layout, recipe.train.ema_decay) if recipe.train.ema_decay else None
        self.sums = ParameterSums(self.layout.shards, world, kernels.update)
        own_steps = range(batches.timeline.origin.step + 1, self.steps + 1)
        self.guard = Guard(recipe.guard, own_steps, phase_starts(recipe.data))
        self.state = State()
        self._last_scale = 1.0
        self._prefetcher = Prefetcher(batches, size, self.layout.data)
        self.passes: Callable[[int, list[Window]], Tensor] | None = None  # a step's, in place of `backpropagate`
        self._scales_loss = recipe.train.precision == "fp16"
        self._loss_function = bound("loss", recipe.train.loss, "train.loss") if recipe.train.loss else None

    def begin(self, weights: WeightSource) -> None:
        self.restore(State(), weights, None)

    def restore(self, state: State, weights: WeightSource, saved: Saved | None) -> None:
        """Before the first update the optimizer has no state, and none is read."""
        self.state = state
        state.loss_scale = (state.loss_scale or self.recipe.train.loss_scale) if self._scales_loss else None
        self._tell_step(state.step)
        self.layout.load(weights)
        self.optimizer.restore(weights, saved if state.updates else None)
        if self.ema:
            self.ema.restore(state, saved)
        else:
            state.ema_total = 0.0

    @property
    def loss_scale(self) -> float:
        return self.state.loss_scale or 1.0

    def fingerprint(self, row_sums: dict[str, Tensor] | None = None) -> str:
        with record_function("fingerprint"):
            return self.sums.fingerprint(self.layout.buffers.checksum, known=row_sums)

    def whole(self, kind: str, name: str) -> Tensor:
        """A copy of a parameter's "weight" or "gradient", on the host. Every rank must call it."""
        shard = next(shard for shard in self.layout.shards if shard.name == name)
        return self.layout.whole(shard, shard.weight if kind == "weight" else shard.gradient / self._last_scale)

    def targets(self, windows: list[Window]) -> list[int]:
        """How many each of a step's sequences has. Every rank must call it."""
        return self._prefetcher.targets(windows)

    def gradient_norm(self, norms: list[float]) -> float:
        """From each parameter's: without the frozen ones, and without the loss scale."""
        trained = [not settings.frozen for _, settings in self.optimizer.parameters]
        return total_norm(compress(norms, trained)) / self.loss_scale

    def step(self) -> StepRecord:
        """The forward and backward passes, the guard's verdict, and the update."""
        began = time.perf_counter()
        state = self.state
        step = state.step + 1
        scale = self._last_scale = self.loss_scale
        windows, _, own_checksum = self._prefetcher.step(step)
        counts = self.targets(windows)
        with record_function("forward and backward"):
            losses = (self.passes or self.backpropagate)(step, windows).sum(1, dtype=torch.float64)
            sums = self.world.combine(F.pad(losses, (1, 0), value=own_checksum))
        with record_function("gradient norm"):
            norms = self.sums.gradient_norms()
        if step < self.steps:
            self._prefetcher.read_ahead(step + 1)  # now that the host has only to wait
        checksum, *figures = torch.cat([sums.to(norms.device), norms]).tolist()  # the one wait before the update
        row_losses = figures[: len(windows)]
        loss = _mean(row_losses, counts)
        norm = self.gradient_norm(figures[len(windows) :])
        logged = self._logged_values(sum(counts))
        lr = learning_rate(self.recipe.optim, self.steps, step) * lr_factor(state.guard, step)

        self.guard.begin_step(state.guard, step)
        self.guard.retest(state.guard, step, loss, norm)
        skipped = (
            self.guard.passes_over(state.guard, step)
            or (None if any(counts) else NO_TARGETS)
            or self._adjust_loss_scale(loss, norm)
            or self.guard.judge(state.guard, step, loss, norm)
        )
        if skipped == "non-finite gradient" and self._exceeds_the_exact_sum():
            skipped = BEYOND_THE_SUM
        row_sums = None if skipped else self._update(lr, norm, scale)
        fingerprint = self.fingerprint(row_sums)  # which waits for a GPU, so that the step's time is whole
        state.step = step

        record = StepRecord(
            ledger=self.batches.timeline.after(step),
            loss=loss,
            source_losses=self._by_source(row_losses, counts, windows),
            targets=sum(counts),
            lr=lr,
            grad_norm=norm,
            fingerprint=fingerprint,
            tokens_checksum=f"{int(checksum) // self.sharding.ranks_per_model % CHECKSUMS:08x}",
            tokens_per_second=len(windows) * self.recipe.data.seq_len / (time.perf_counter() - began),
            loss_scale=scale if self._scales_loss else None,
            attempt=attempt_of(state.guard, step),
            skipped=skipped,
            diverged=self.guard.has_diverged(state.guard, step),
            logged={},
        )
        record.log(logged)
        activity.mark_step(time.perf_counter() - began)
        return record

    def backpropagate(
        self,
        step: int,
        windows: list[Window],
        limit: int | None = None,
        watcher: Callable[[Batch], None] | None = None,
        assigned: list[tuple[int, bool]] | None = None,
        observe: Callable[[Tensor, Tensor], None] | None = None,
    ) -> Tensor:
        """Gradient accumulation over a step's micro-batches. Returns this rank's losses [batch, T], zero elsewhere.

        With a watcher, which is shown each micro-batch first, the blocks run eagerly, for hooks to see. It takes
        any `assigned` micro-batches in place of this rank's own. `observe` is shown each pass's output and losses.
        """
        if self._lacks:
            raise InputError(self._lacks)
        size = settled(self.recipe.train.micro_batch_size)
        counts = self.targets(windows)
        scale = self.loss_scale / max(1, sum(counts))
        losses = torch.zeros(len(windows), self.recipe.data.seq_len, device=self.device)
        compiled = self.recipe.runtime.compile is True and watcher is None
        count = min(len(windows) // size, limit or len(windows))
        if assigned:
            count = len(assigned) * self.layout.data.size
        waiting = iter(assigned or ())

        def forward(index: int, real: bool) -> Tensor:
            if assigned is not None:
                index, real = next(waiting)
            rows = slice(index * size, (index + 1) * size)
            batch = self._prefetcher.micro_batch(windows[rows])
            if not real:
                batch = batch.as_dummy()
            if watcher:
                watcher(batch)
            self.model.auxiliary.begin_pass(scale, sum(counts[rows]) if real else 0)
            workspace, z_loss = self.layout.workspace(), self.recipe.train.z_loss
            objective = Objective(scale, z_loss, workspace, self._loss_function, self.model.auxiliary)
            seed = derive_seed(self.recipe.seed, "dropout", step, index)
            total, each = self.model.loss(*on_device(batch, self.device), objective, seed)
            if observe:
                observe(total, each)
            if real:
                losses[rows] = each.detach()
            return total

        self.model.auxiliary.clear()
        self._tell_step(step)
        self.model.train()
        use_compiled_blocks(self.model, compiled)
        self.layout.run(count, forward, watcher is not None, self.loss_scale)
        use_compiled_blocks(self.model, False)
        self.model.eval()
        return losses

    def close(self) -> None:
        self._prefetcher.close()
        self.layout.close()

    def _update(self, lr: float, norm: float, loss_scale: float) -> dict[str, Tensor]:
        """Gradient clipping and the loss scale are one factor, which the optimizer applies."""
        clip = self.recipe.optim.clip_norm
        clipping = min(1.0, clip / (norm + 1e-6)) if clip else 1.0
        self.state.updates += 1
        with record_function("update"):
            row_sums = self.optimizer.update(self.state.updates, lr, clipping / loss_scale)
            self.layout.publish(copied=row_sums)
            if self.ema:
                self.ema.update(self.state)
        return row_sums

    def _exceeds_the_exact_sum(self) -> bool:
        """Tell whether the gradients were all finite until they were summed."""
        if self.sharding.reduce != "exact":
            return False
        held = [shard.gradient for shard in self.layout.shards if shard.gradient.numel()]
        kinds = [(bool(each.isinf().any()), bool(each.isnan().all())) for each in held]
        is_too_large, is_nan = self.world.any(*(any(kind[n] for kind in kinds) for n in (0, 1)))
        return is_too_large and not is_nan

    def _tell_step(self, step: int) -> None:
        if self.recipe.plugins:
            self.model.step = step

    def _logged_values(self, targets: int) -> dict[str, float]:
        """On the main rank. A run with nothing to log waits for nothing here."""
        if not (self.model.logs_values or self._loss_function):
            return {}
        if self.model.config.plugin_parts:
            self.layout.buffers.refuse_changes(self.model)
        rows = [row for rank in self.world.gather_on_main(self.model.auxiliary.take_rows(self.device)) for row in rank]
        return merge_rows(rows, self.sharding.tensor * targets)

    def _adjust_loss_scale(self, loss: float, norm: float) -> str | None:
        """In fp16, a gradient that overflows under a scale above 1 is the scale's fault, not the run's."""
        state = self.state
        if state.loss_scale is None or not math.isfinite(loss):
            return None
        state.steps_at_scale += 1
        if not math.isfinite(norm) and state.loss_scale > 1:
            state.loss_scale = state.loss_scale / 2
            state.steps_at_scale = 0
            return "loss scale overflow"
        if math.isfinite(norm) and state.steps_at_scale >= self.recipe.train.loss_scale_growth_steps:
            state.loss_scale = state.loss_scale * 2
            state.steps_at_scale = 0
        return None

    def _by_source(self, row_losses: list[float], counts: list[int], windows: list[Window]) -> dict[str, float]:
        sources = self.batches.corpus.train
        if len(sources) == 1:
            return {}
        losses = {}
        for index in sorted({window.source for window in compress(windows, counts)}):
            rows = [row for row, window in enumerate(windows) if window.source == index]
            losses[sources[index].name] = _mean([row_losses[row] for row in rows], [counts[row] for row in rows])
        return losses


def _mean(row_losses: list[float], counts: list[int]) -> float:
    return sum(row_losses) / max(1, sum(counts))


# Sets a process up for a recipe's training.


@contextmanager
def open_trainer(recipe: Recipe, batches: TrainingBatches, world: World) -> Iterator[Trainer]:
    """A trainer, in a process that is set up as its recipe says."""
    recipe = fitted(for_this_machine(recipe), world.size)
    device = world.device(recipe.runtime.device)
    threads = settled(recipe.runtime.threads)
    any_operator = not recipe.model.is_built_in
    with repeatable(device, threads, any_operator), process_group_for(world, recipe.parallel.offload):
        if device.type == "cuda":
            gc.collect()  # an earlier run's model, as in a sweep
        with arithmetic_of(recipe), closing(Trainer(recipe, batches, world)) as trainer:
            yield trainer
