"""One step of training, and the state that it changes."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import record_function

from ostro.config.recipe import ResolvedRecipe
from ostro.data.batches import Batch, TrainingBatches, phase_starts
from ostro.errors import InputError
from ostro.model.auxiliary import merge_rows, with_real_tokens
from ostro.model.loss import LossSettings
from ostro.model.transformer import without_dropout
from ostro.model.weights import WeightSource, initial_weights_of
from ostro.ops.arithmetic import arithmetic
from ostro.ops.kernels import compute_dtype, load
from ostro.ops.portable.mode import arithmetic_of
from ostro.optim.base import Saved
from ostro.optim.build import build_optimizer
from ostro.optim.schedules import learning_rate
from ostro.parallel.apply import choose_sharding, parallelize, use_compiled_blocks
from ostro.parallel.norms import ParameterSums
from ostro.plugins.registry import bound
from ostro.progress import activity
from ostro.runtime.determinism import repeatable
from ostro.runtime.world import World, moved, process_group_for
from ostro.seeds import derive_seed
from ostro.setup.checks import for_this_machine
from ostro.setup.objectives import build_objective
from ostro.setup.ranks import fitted
from ostro.setup.tuning import missing_for_kernels, with_plain_kernels
from ostro.specs import spec_of
from ostro.train.ema import MovingAverage
from ostro.train.frozen import load_frozen
from ostro.train.guard import BEYOND_THE_SUM, Guard, attempt_of, lr_factor
from ostro.train.prefetch import CHECKSUMS, Prefetcher, StepBatch, as_tensors
from ostro.train.rollouts import Rollouts
from ostro.train.state import State, StepRecord

NO_TARGETS = "no targets"  # why a step is skipped whose data masks them all


class Observer:
    """Watches each pass of `Trainer.forward_backward`."""

    needs_hooks = False  # if so the blocks run eagerly, and each pass ends before the next begins

    def before_forward(self, batch: Batch) -> None:
        pass

    def before_backward(self, output: Tensor, losses: Tensor) -> None:
        pass


class HookObserver(Observer):
    """The observer for a caller that has put hooks on the model's modules."""

    needs_hooks = True

    def __init__(self, on_batch: Callable[[Batch], None]) -> None:
        self.on_batch = on_batch

    def before_forward(self, batch: Batch) -> None:
        self.on_batch(batch)


class Trainer:
    """Holds the model, the optimizer and the state of a run, and takes its steps.

    A step is `next_batch`, `forward_backward`, `judge` and `update`, which every rank must call in that order.

    The weights are undefined until `begin` or `restore`.
    """

    def __init__(self, recipe: ResolvedRecipe, batches: TrainingBatches, world: World) -> None:
        self.recipe = recipe
        self.batches = batches
        self.world = world
        self.device = world.device(recipe.runtime.device)
        self.steps = recipe.train.steps
        self.sharding = choose_sharding(recipe, world)
        size = recipe.train.micro_batch_size
        model = spec_of(recipe.model.architecture).skeleton(compute_dtype(recipe.train.precision))
        self.objective = model.objective = build_objective(recipe) if recipe.train.objective else None
        self.reads = recipe.train.demands.reads
        if self.reads != "text":  # which would blur the ratio to a reference, or to the sampler
            without_dropout(model)
        compiled = recipe.runtime.compile is True
        self._lacks = missing_for_kernels(recipe)  # which matters only if it is to take a step
        kernels = load((with_plain_kernels(recipe) if self._lacks else recipe).runtime.kernels)
        shape = size, recipe.data.seq_len
        self.layout = parallelize(model, world, self.device, self.sharding, compiled, shape, kernels)
        self.model = self.layout.model.eval()  # but during `forward_backward`
        self.optimizer = build_optimizer(recipe, self.layout)
        self.ema = MovingAverage(self.layout, recipe.train.ema_decay) if recipe.train.ema_decay else None
        self.sums = ParameterSums(self.layout.shards, world, kernels.update)
        own_steps = range(batches.timeline.origin.step + 1, self.steps + 1)
        self.guard = Guard(recipe.guard, own_steps, phase_starts(recipe.data), self.reads == "text")
        self.state = State()
        self._last_scale = 1.0  # the loss scale that the gradients have
        self._step_began = 0.0
        self._has_frozen = False
        trims = self.reads != "text" and not (compiled or kernels.is_fp8)
        self.source = Prefetcher(batches, size, self.layout.data_ranks, self.objective, trims)
        if self.objective and self.reads == "prompts":
            self.source = Rollouts(recipe, batches, self.layout, self.objective, trims)
        self.norms: list[float] = []  # of each parameter's gradient, in the last step
        self._scales_loss = recipe.train.precision == "fp16"
        self._loss_function = bound("loss", recipe.train.loss, "train.loss") if recipe.train.loss else None

    def begin(self, weights: WeightSource) -> None:
        """Start from a model's weights. The objective's own parameters start afresh."""
        own = weights
        if self.objective:
            own = initial_weights_of(nn.ModuleDict({"objective": build_objective(self.recipe)}), self.recipe.seed)
        self.restore(State(), lambda name, rows: (own if name.startswith("objective.") else weights)(name, rows), None)

    def restore(self, state: State, weights: WeightSource, saved: Saved | None) -> None:
        """Load the state, the weights, the EMA and, unless it has yet to make an update, the optimizer's state."""
        self.state = state
        self.source.forget()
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
        """Gather a copy of a parameter's unsharded "weight" or "gradient", on the host. Every rank must call it."""
        shard = next(shard for shard in self.layout.shards if shard.name == name)
        return self.layout.whole(shard, shard.weight if kind == "weight" else shard.gradient / self._last_scale)

    def gradient_norm(self, norms: list[float] | None = None) -> float:
        """Return the unscaled global gradient norm of the trainable parameters, from each one's if those are known."""
        trained = [not settings.frozen for _, settings in self.optimizer.parameters]
        norms = norms or self.sums.gradient_norms().tolist()
        return arithmetic().norm(list(compress(norms, trained))) / self._last_scale

    def batch(self, step: int) -> StepBatch:
        return self.source.batch(step)

    def step(self) -> StepRecord:
        """Take the next step, with no cross-check."""
        batch = self.next_batch()
        return self.update(self.judge(batch, self.forward_backward(batch)))

    def next_batch(self) -> StepBatch:
        self._step_began = time.perf_counter()
        return self.batch(self.state.step + 1)

    def forward_backward(
        self,
        batch: StepBatch,
        passes: list[tuple[int, bool]] | None = None,
        observer: Observer = Observer(),  # noqa: B008
        loss_scale: float | None = None,
    ) -> Tensor:
        """Accumulate the gradients of a batch. Returns this rank's losses [batch, T], which are zero in others' rows.

        `passes` are (micro-batch, whether it is real), to make in place of this rank's own.
        """
        if self._lacks:
            raise InputError(self._lacks)
        self._last_scale = loss_scale or self.loss_scale
        scale = self._last_scale / (math.fsum(batch.counts or batch.targets) or 1)
        losses = torch.zeros(len(batch.windows), self.recipe.data.seq_len, device=self.device)

        def forward(index: int, real: bool) -> Tensor:
            # An objective may not expect a batch without targets, so its dummy pass is scaled by zero instead.
            tokens = batch.micro_batch(index) if real or self.objective else batch.micro_batch(index).as_dummy()
            observer.before_forward(tokens if real else tokens.as_dummy())
            targets = sum(batch.targets[batch.rows(index)]) if real else 0
            self.model.auxiliary.begin_pass(self._last_scale / max(1, sum(batch.targets)), targets)
            count = batch.counts[index] if batch.counts else targets
            total, each = self.run_objective(
                tokens, scale, count, real, derive_seed(self.recipe.seed, "dropout", batch.step, index)
            )
            observer.before_backward(total, each)
            if real:
                losses[batch.rows(index), : each.shape[1]] = each.detach()[: batch.micro_batch_size]
            return total

        self.load_frozen()
        self.model.auxiliary.clear()
        self._tell_step(batch.step)
        self.model.train()
        use_compiled_blocks(self.model, self.recipe.runtime.compile is True and not observer.needs_hooks)
        with record_function("forward and backward"):
            own = passes or self.layout.data_ranks.accumulation_steps(batch.micro_batches)
            in_all = len(passes) * self.layout.data_ranks.size if passes else batch.micro_batches  # the reducer's terms
            self.layout.run(own, in_all, forward, observer.needs_hooks, self._last_scale)
        use_compiled_blocks(self.model, False)
        self.model.eval()
        return losses

    def run_objective(
        self, batch: Batch, scale: float, count: float, real: bool, seed: int | None
    ) -> tuple[Tensor, Tensor]:
        """Run the forward pass of one micro-batch. Returns the scalar to differentiate, and the tokens' losses."""
        workspace, z_loss = self.layout.workspace(), self.recipe.train.z_loss
        settings = LossSettings(scale, z_loss, workspace, self._loss_function, self.model.auxiliary, count, real)
        inputs, targets, starts, fields = as_tensors(batch, self.device)
        # A run that began under earlier rules of data goes on counting its padding.
        is_padded = (
            batch.filled is not None and not batch.filled.all() and self.batches.corpus.train[0].files[0].is_strict
        )
        filled = moved(batch.real.copy(), self.device) if is_padded else None
        return with_real_tokens(filled, self.model.loss, inputs, targets, starts, settings, seed, fields)

    def load_frozen(self) -> None:
        """Load the objective's frozen models when they are first needed. One may be the run's first checkpoint."""
        if self.model.objective and not self._has_frozen:
            load_frozen(self.model.objective, self.recipe, self.layout, self.sharding)
            self._has_frozen = True

    def judge(self, batch: StepBatch, losses: Tensor) -> StepRecord:
        """Sum the loss and the gradient norm over the ranks, and decide whether the step is skipped.

        The verdict is the step's record, but for what `update` adds. The guard's history and the loss scale advance.
        """
        state, step = self.state, batch.step
        checksum, row_losses, self.norms = self._to_host(batch, losses)
        loss, norm = _mean(row_losses, batch.targets), self.gradient_norm(self.norms)
        logged = batch.logged | self._logged_values(sum(batch.targets))

        self.guard.begin_step(state.guard, step)
        self.guard.check_bad_batch(state.guard, step, loss, norm)
        skipped = (
            self.guard.passes_over(state.guard, step)
            or (None if any(batch.targets) else NO_TARGETS)
            or self._adjust_loss_scale(loss, norm)
            or self.guard.judge(state.guard, step, loss, norm)
        )
        if skipped == "non-finite gradient" and self._exceeds_the_exact_sum():
            skipped = BEYOND_THE_SUM
        record = StepRecord(
            ledger=self.batches.timeline.after(step),
            loss=loss,
            source_losses=self._by_source(row_losses, batch),
            targets=sum(batch.targets),
            lr=learning_rate(self.recipe.optim, self.steps, step) * lr_factor(state.guard, step),
            grad_norm=norm,
            tokens_checksum=f"{checksum // self.sharding.ranks_per_model % CHECKSUMS:08x}",
            loss_scale=self._last_scale if self._scales_loss else None,
            attempt=attempt_of(state.guard, step),
            skipped=skipped,
            diverged=self.guard.has_diverged(state.guard, step),
            samples=batch.samples,
        )
        record.log(logged)
        return record

    def update(self, verdict: StepRecord) -> StepRecord:
        """Update the weights, unless the step is skipped, and complete its record."""
        row_sums = None if verdict.skipped else self._optimize(verdict.lr, verdict.grad_norm)
        fingerprint = self.fingerprint(row_sums)  # which waits for a GPU, so that the step's time is complete
        self.state.step = verdict.step
        seconds = time.perf_counter() - self._step_began
        activity.mark_step(seconds)
        tokens = verdict.ledger.tokens - self.batches.timeline.after(verdict.step - 1).tokens
        if self.reads != "text":  # whose rows are trimmed
            sampled = verdict.targets if self.reads == "prompts" else 0
            tokens = sum(window.targets for window in self.batch(verdict.step).windows) + sampled
        return replace(verdict, fingerprint=fingerprint, tokens_per_second=tokens / seconds)

    def close(self) -> None:
        self.source.close()
        self.layout.close()

    def _to_host(self, batch: StepBatch, losses: Tensor) -> tuple[int, list[float], list[float]]:
        """Return the tokens' checksum, each sequence's loss and each parameter's gradient norm, in one wait."""
        sums = self.world.combine(F.pad(losses.sum(1, dtype=torch.float64), (1, 0), value=batch.checksum))
        with record_function("gradient norm"):
            norms = self.sums.gradient_norms()
        if batch.step < self.steps:
            self.source.read_ahead(batch.step + 1)  # now that the host has only to wait
        checksum, *figures = torch.cat([sums.to(norms.device), norms]).tolist()
        return int(checksum), figures[: len(losses)], figures[len(losses) :]

    def _optimize(self, lr: float, norm: float) -> dict[str, Tensor]:
        """Run the optimizer, which applies gradient clipping and the loss scale as one factor."""
        clip = self.recipe.optim.clip_norm
        clipping = min(1.0, clip / (norm + 1e-6)) if clip else 1.0
        self.state.updates += 1
        with record_function("update"):
            row_sums = self.optimizer.update(self.state.updates, lr, clipping / self._last_scale)
            self.layout.sync_compute_weights(copied=row_sums)
            if self.ema:
                self.ema.update(self.state)
        return row_sums

    def _exceeds_the_exact_sum(self) -> bool:
        """Tell whether the gradients were all finite until they were summed."""
        if self.sharding.reduce != "exact":
            return False
        held = [shard.gradient for shard in self.layout.shards if shard.gradient.numel()]
        is_too_large, is_nan = self.world.any(any(g.isinf().any() for g in held), any(g.isnan().all() for g in held))
        return is_too_large and not is_nan

    def _tell_step(self, step: int) -> None:
        if self.recipe.plugins:
            self.model.step = step

    def _logged_values(self, targets: int) -> dict[str, float]:
        """Merge what modules and the loss have logged, on the main rank. With nothing to log, no rank waits here."""
        if not (self.model.logs_values or self._loss_function or self.objective):
            return {}
        if self.model.config.plugin_parts or self.objective:
            self.layout.buffers.refuse_changes(self.model)
        rows = [row for rank in self.world.gather_on_main(self.model.auxiliary.take_rows(self.device)) for row in rank]
        return merge_rows(rows, self.sharding.tensor * targets)

    def _adjust_loss_scale(self, loss: float, norm: float) -> str | None:
        """Adjust fp16's dynamic loss scale, and return a reason to skip the step if it overflowed.

        A gradient that overflows under a scale above 1 is the scale's fault, not the run's.
        """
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

    def _by_source(self, row_losses: list[float], batch: StepBatch) -> dict[str, float]:
        sources, windows, counts = self.batches.corpus.train, batch.windows, batch.targets
        if len(sources) == 1:
            return {}
        losses = {}
        for index in sorted({window.source for window in compress(windows, counts)}):
            rows = [row for row, window in enumerate(windows) if window.source == index]
            losses[sources[index].name] = _mean([row_losses[row] for row in rows], [counts[row] for row in rows])
        return losses


def _mean(row_losses: list[float], counts: list[int]) -> float:
    return sum(row_losses) / max(1, sum(counts))


@contextmanager
def open_trainer(recipe: ResolvedRecipe, batches: TrainingBatches, world: World) -> Iterator[Trainer]:
    """Set this process up as the recipe says, and yield a trainer."""
    recipe = fitted(for_this_machine(recipe), world.size)
    device = world.device(recipe.runtime.device)
    threads = recipe.runtime.threads
    any_operator = not recipe.model.is_built_in or bool(recipe.train.objective or recipe.model.plugin_parts)
    with repeatable(device, threads, any_operator), process_group_for(world, recipe.parallel.offload):
        if device.type == "cuda":
            gc.collect()  # an earlier run's model, as in a sweep
        with arithmetic_of(recipe), closing(Trainer(recipe, batches, world)) as trainer:
            yield trainer
