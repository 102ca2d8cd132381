"""One step of training, and the state that it changes."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import record_function

from ostro.config.recipe import OptimSection, Recipe, settled
from ostro.data.batches import Batch, TrainingBatches, phase_starts
from ostro.data.order import Window
from ostro.model.loss import Objective, Workspace
from ostro.model.weights import WeightSource, skeleton
from ostro.optim.adamw import AdamW
from ostro.optim.muon import Muon
from ostro.optim.schedules import learning_rate
from ostro.parallel.apply import choose_sharding, parallelize, use_compiled_blocks
from ostro.parallel.layout import Shard
from ostro.parallel.sums import ParameterSums
from ostro.runtime.determinism import repeatable
from ostro.runtime.devices import DTYPES, on_device
from ostro.runtime.world import World, process_group_for
from ostro.seeds import derive_seed
from ostro.train.guard import Guard, attempt_of, lr_factor
from ostro.train.prefetch import CHECKSUMS, Prefetcher
from ostro.train.state import State, StepRecord


class Trainer:
    """Takes a resolved recipe. Its weights are undefined until `begin` or `restore`."""

    def __init__(self, recipe: Recipe, batches: TrainingBatches, world: World) -> None:
        self.recipe, self.batches, self.world = recipe, batches, world
        self.device, self.steps = world.device(recipe.runtime.device), settled(recipe.train.steps)
        self.sharding, size = choose_sharding(recipe, world), settled(recipe.train.micro_batch_size)
        model, compiled = (
            skeleton(recipe.model.architecture, DTYPES[recipe.train.precision]),
            recipe.runtime.compile is True,
        )
        self.layout = parallelize(model, world, self.device, self.sharding, compiled, (size, recipe.data.seq_len))
        self.model = self.layout.model.eval()  # but for the length of `backpropagate`
        self.optimizer = _optimizer_for(self.layout.shards, recipe.optim, world)
        self.sums = ParameterSums(self.layout.shards, world)
        own_steps = range(batches.timeline.origin.step + 1, self.steps + 1)
        self.guard = Guard(recipe.guard, own_steps, phase_starts(recipe.data))
        self.state = State()
        self._prefetcher = Prefetcher(batches, size, self.layout.data)
        self._scales_loss = recipe.train.precision == "fp16"

    def begin(self, weights: WeightSource) -> None:
        self.restore(State(), weights, None)

    def restore(self, state: State, weights: WeightSource, slot: Callable[[str], WeightSource] | None) -> None:
        """Before the first update the optimizer's slots are zero, and are not read."""
        self.state = state
        state.loss_scale = (state.loss_scale or self.recipe.train.loss_scale) if self._scales_loss else None
        self.layout.load(weights)
        for name, tensors in self.optimizer.slots.items():
            source = slot(name) if slot and state.updates else None
            for shard, tensor in zip(self.layout.shards, tensors):
                tensor.copy_(shard.part_of(source)) if source and len(tensor) else tensor.zero_()

    @property
    def loss_scale(self) -> float:
        return self.state.loss_scale or 1.0

    def fingerprint(self) -> str:
        with record_function("fingerprint"):
            return self.sums.fingerprint()

    def kernels(self) -> dict[str, str]:
        """Those of Ostro's own that the run uses in place of the plain ones, which round differently."""
        model, data = self.model.config, self.recipe.data
        plain = model.has_plain_attention(data.seq_len, data.mask_documents)
        blocked = model.takes_blocked_attention(data.seq_len, self.device.type) and not plain
        return {"attention": "blocked"} if blocked else {}

    def step(self) -> StepRecord:
        began, state = time.perf_counter(), self.state
        step, scale = state.step + 1, self.loss_scale
        windows, _, own_checksum = self._prefetcher.step(step)
        with record_function("forward and backward"):
            losses = self.backpropagate(step, windows).sum(1, dtype=torch.float64)
            sums = self.world.combine(F.pad(losses, (1, 0), value=own_checksum))
        with record_function("gradient norm"):
            norms = self.sums.gradient_norms()
        if step < self.steps:
            self._prefetcher.read_ahead(step + 1)  # now that the host has only to wait
        checksum, *figures = torch.cat([sums.to(norms.device), norms]).tolist()  # the one wait before the update
        row_losses = figures[: len(windows)]
        loss, norm = _mean(row_losses, windows), math.hypot(*figures[len(windows) :]) / scale
        lr = learning_rate(self.recipe.optim, self.steps, step) * lr_factor(state.guard, step)

        self.guard.begin_step(state.guard, step)
        skipped = (
            self.guard.passes_over(state.guard, step)
            or self._adjust_loss_scale(loss, norm)
            or self.guard.judge(state.guard, step, loss, norm)
        )
        if not skipped:
            state.updates += 1
            clip = self.recipe.optim.clip_norm
            with record_function("update"):
                self.optimizer.update(state.updates, lr, (min(1.0, clip / (norm + 1e-6)) if clip else 1.0) / scale)
                self.layout.publish()
        state.step, weights = step, self.fingerprint()  # which waits for a GPU, so that the step's time is whole

        return StepRecord(
            ledger=self.batches.timeline.after(step),
            loss=loss,
            source_losses=self._by_source(row_losses, windows),
            targets=sum(window.targets for window in windows),
            lr=lr,
            grad_norm=norm,
            fingerprint=weights,
            tokens_checksum=f"{int(checksum) // self.sharding.ranks_per_model % CHECKSUMS:08x}",
            tokens_per_second=len(windows) * self.recipe.data.seq_len / (time.perf_counter() - began),
            loss_scale=scale if self._scales_loss else None,
            attempt=attempt_of(state.guard, step),
            skipped=skipped,
            diverged=self.guard.has_diverged(state.guard, step),
        )

    def backpropagate(
        self, step: int, windows: list[Window], limit: int | None = None, watcher: Callable[[Batch], None] | None = None
    ) -> Tensor:
        """Sum a step's gradient into the shards. Returns this rank's losses [batch, T], zero elsewhere.

        With a watcher, which is shown each micro-batch first, the blocks run eagerly, for hooks to see.
        """
        size = settled(self.recipe.train.micro_batch_size)
        scale = self.loss_scale / sum(window.targets for window in windows)
        losses = torch.zeros(len(windows), self.recipe.data.seq_len, device=self.device)
        compiled = self.recipe.runtime.compile is True and watcher is None

        def forward(index: int, real: bool) -> Tensor:
            rows = slice(index * size, (index + 1) * size)
            batch = self._prefetcher.micro_batch(windows[rows])
            if not real:
                batch = batch.as_dummy()
            if watcher:
                watcher(batch)
            objective = self._objective(scale, watched=watcher is not None)
            seed = derive_seed(self.recipe.seed, "dropout", step, index)
            total, each = self.model.loss(*on_device(batch, self.device), objective, seed)
            if real:
                losses[rows] = each.detach()
            return total

        self.model.train()
        use_compiled_blocks(self.model, compiled)
        self.layout.run(min(len(windows) // size, limit or len(windows)), forward, watched=watcher is not None)
        use_compiled_blocks(self.model, False)
        self.model.eval()
        return losses

    def close(self) -> None:
        self._prefetcher.close()
        self.layout.close()

    def _objective(self, scale: float, watched: bool) -> Objective:
        # On a CPU torch's own softmax is the faster, unless there is a cast or a cap to fuse with it.
        plain = self.device.type == "cpu" and self.model.precision == torch.float32 and not self.model.config.logit_cap
        fused = self.recipe.runtime.compile is True and not plain
        # The eager loss has larger buffers than the fused one, which are not to outlast a probe.
        workspace = Workspace() if fused and watched else self.layout.workspace()
        return Objective(scale, self.recipe.train.z_loss, workspace, compiled=fused and not watched)

    def _adjust_loss_scale(self, loss: float, norm: float) -> str | None:
        """In fp16, a gradient that overflows under a scale above 1 is the scale's fault, not the run's."""
        state = self.state
        if state.loss_scale is None or not math.isfinite(loss):
            return None
        state.steps_at_scale += 1
        if not math.isfinite(norm) and state.loss_scale > 1:
            state.loss_scale, state.steps_at_scale = state.loss_scale / 2, 0
            return "loss scale overflow"
        if math.isfinite(norm) and state.steps_at_scale >= self.recipe.train.loss_scale_growth_steps:
            state.loss_scale, state.steps_at_scale = state.loss_scale * 2, 0
        return None

    def _by_source(self, row_losses: list[float], windows: list[Window]) -> dict[str, float]:
        sources, losses = self.batches.corpus.train, {}
        for index in sorted({window.source for window in windows}) if len(sources) > 1 else ():
            rows = [row for row, window in enumerate(windows) if window.source == index]
            losses[sources[index].name] = _mean([row_losses[row] for row in rows], [windows[row] for row in rows])
        return losses


def _optimizer_for(shards: list[Shard], settings: OptimSection, world: World) -> AdamW:
    return Muon(shards, settings, world) if settings.name == "muon" else AdamW(shards, settings)


def _mean(row_losses: list[float], windows: list[Window]) -> float:
    return sum(row_losses) / sum(window.targets for window in windows)


@contextmanager
def open_trainer(recipe: Recipe, batches: TrainingBatches, world: World) -> Iterator[Trainer]:
    """A trainer, in a process that is set up as its recipe says."""
    device = world.device(recipe.runtime.device)
    with repeatable(device, settled(recipe.runtime.threads)), process_group_for(world, recipe.parallel.offload):
        if device.type == "cuda":
            gc.collect()  # an earlier run's model, as in a sweep
        with closing(Trainer(recipe, batches, world)) as trainer:
            yield trainer
