"""The batch source of an objective that reads prompts: samples from the model, with their rewards.

Prompts are sampled in groups of a fixed size, and each token is drawn by (seed, step, row, position). So the samples
are a function of the weights, whichever rank draws them.
"""

import logging
import math
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from ostro.config.fields import name_of
from ostro.config.recipe import ResolvedRecipe
from ostro.data.batches import Batch, TrainingBatches
from ostro.data.fields import RecordFields
from ostro.data.order import SequenceRef
from ostro.data.tokens import TokenStream
from ostro.data.validation import packed_validation_windows
from ostro.evals.generation import Prompt, continuations, end_tokens
from ostro.evals.rewards import BadReward, rewarded
from ostro.evals.sampler import Sampling
from ostro.evals.scoring import Scorer
from ostro.model.objective import Objective
from ostro.parallel.layout import Layout
from ostro.plugins.registry import bound
from ostro.runtime.world import World
from ostro.seeds import derive_seed
from ostro.train.prefetch import Prefetcher, StepBatch

log = logging.getLogger("ostro")
IDLE_STEPS = 3  # in a row with no signal, after which that is said
ROWS = {"cpu": 64, "cuda": 128}  # that are sampled together
Group = dict[str, Any]  # a prompt's file, record and text, and its samples


class Rollouts(Prefetcher):
    objective: Objective

    def __init__(
        self, recipe: ResolvedRecipe, batches: TrainingBatches, layout: Layout, objective: Objective, trims: bool
    ) -> None:
        super().__init__(batches, recipe.train.micro_batch_size, layout.data_ranks, objective, trims)
        self.recipe, self.layout, self.rollout = recipe, layout, objective.rollout
        self._scorer = Scorer(layout.model, batches.corpus.tokenizer, World(), layout.device, recipe.data.seq_len)
        self._records = RecordFields(batches.corpus)
        self._reward = bound("reward", self.rollout.reward)
        self._ends = end_tokens(batches.corpus.tokenizer)
        self._idle = 0

    def read_ahead(self, step: int) -> None:
        pass  # the next step's weights do not exist yet

    def validate(self, name: str) -> dict[str, Any]:
        """Compute the mean reward of greedy completions of a validation set's prompts."""
        stream = self.batches.corpus.validation[name]
        windows = packed_validation_windows(stream, self.recipe.data.seq_len, self.recipe.eval.max_tokens)
        groups = self._draw([(stream, window) for window in windows], 1, Sampling.of({}), 0)
        reward = _mean([group["samples"][0]["reward"] for group in groups])
        protocol = f"one greedy completion of up to {self.rollout.max_tokens} tokens; the loss is minus the reward"
        return {"protocol": protocol, "loss": 0.0 - reward, "reward": reward, "targets": len(groups)}

    def _read(self, step: int) -> StepBatch:
        prompts, count = self.batches.sequences(step), self.rollout.samples
        sampling = Sampling.of({"temperature": self.rollout.temperature}).model_copy(update={"as_policy": True})
        groups = self._draw([(self.batches.stream_of(each), each) for each in prompts], count, sampling, step)
        rows = []
        for window, group in zip(prompts, groups):
            ids = self.batches.stream_of(window).read(*window.spans[0]).tolist()
            rewards = torch.tensor([each["reward"] for each in group["samples"]])
            numbers = {"reward": rewards} | self.objective.assess(rewards)
            for place, each in enumerate(group["samples"]):
                scored = [False] * len(ids) + [not self.batches.is_excluded(window)] * len(each["tokens"])
                own = {name: float(values[place]) for name, values in numbers.items()}
                rows.append((ids + each["tokens"], scored, own | {"logprob": each.pop("logprobs")}, len(ids)))

        def read(some: slice) -> Batch:
            batch = Batch.of_rows([row[:2] for row in rows[some]], self.recipe.data.seq_len)
            fields = {name: np.zeros(batch.targets.shape, np.float32) for name in rows[0][2]}
            for row, (tokens, _, numbers, first) in enumerate(rows[some]):
                for name, value in numbers.items():
                    fields[name][row, first - 1 : len(tokens) - 1] = value
            return replace(batch, fields=fields)

        batch = self._step_batch(step, [window for window in prompts for _ in range(count)], read)
        figures = self._figures(groups)
        self._idle = self._idle + 1 if figures["no_signal"] == 1 else 0
        if self._idle == IDLE_STEPS and self.world.is_main:
            sample = groups[0]["samples"][0]
            log.warning(
                "For %d steps all samples of each prompt have had one reward, which teaches nothing. %r got %g.",
                *(IDLE_STEPS, sample["text"][:200], sample["reward"]),
            )
        return replace(batch, samples=groups, logged=figures)

    def _figures(self, groups: list[Group]) -> dict[str, float]:
        samples = [each for group in groups for each in group["samples"]]
        tokens = sum(len(each["tokens"]) for each in samples)
        return {
            "reward": _mean([each["reward"] for each in samples]),
            "length": tokens / len(samples),
            "entropy": math.fsum(each.pop("entropy") for each in samples) / tokens,
            "no_signal": _mean([len({each["reward"] for each in group["samples"]}) == 1 for group in groups]),
            "truncated": _mean([each["tokens"][-1] not in self._ends for each in samples]),
        }

    def _draw(
        self, prompts: list[tuple[TokenStream, SequenceRef]], count: int, sampling: Sampling, step: int
    ) -> list[Group]:
        """Sample and reward each prompt `count` times. The ranks share the work, and each gets all of it."""
        size = max(1, ROWS[self.layout.device.type] // count)
        firsts = range(0, len(prompts), size)
        with self.layout.gathered():
            own = [
                self._together(prompts[at : at + size], at, count, sampling, step)
                for at in firsts[self.world.rank :: self.world.size]
            ]
        ranks = self.world.gather(own)
        groups = list(chain(*(ranks[index % len(ranks)][index // len(ranks)] for index in range(len(firsts)))))
        for group in groups:
            if bad := next((each for each in group["samples"] if isinstance(each["reward"], str)), None):
                raise BadReward(
                    f"The reward {name_of(self.rollout.reward)} {bad['reward']}\nThat was in "
                    f"{f'step {step}' if step else 'validation'}, for {group['file']}, record {group['record']}, with "
                    f"the prompt {group['prompt'][-200:]!r} and the completion {bad['text'][:400]!r}. The steps so far "
                    "are saved. Mend the reward, and go on with fork.from."
                )
        return groups

    def _together(
        self, some: list[tuple[TokenStream, SequenceRef]], first: int, count: int, sampling: Sampling, step: int
    ) -> list[Group]:
        tokenizer = self._scorer.tokenizer
        prompts = [
            each
            for stream, window in some
            for each in [Prompt(stream.read(*window.spans[0]).tolist(), self._ends)] * count
        ]
        keys = [derive_seed(self.recipe.seed, "rollout", step, first * count + row) for row in range(len(prompts))]
        lengths = [min(self.rollout.max_tokens, self.recipe.data.seq_len + 1 - len(each.ids)) for each in prompts]
        sequences = continuations(self._scorer, prompts, keys, lengths, sampling)
        groups = []
        for row, (stream, window) in zip(range(0, len(prompts), count), some):
            part, span = next(stream.stretches(window.start, 1))
            record = self._records.record(part.origin, number := part.record_at(span.start))
            samples = []
            for each in sequences[row : row + count]:
                text = prompts[row].text_of(tokenizer, each.tokens)
                try:
                    reward: float | str = rewarded(self._reward, text, record)
                except BadReward as problem:  # which every rank raises, once all have it
                    reward = str(problem)
                samples.append(
                    {
                        "text": text,
                        "reward": reward,
                        "tokens": each.tokens,
                        "logprobs": each.logprobs,
                        "entropy": each.entropy,
                    }
                )
            prompt = tokenizer.decode(prompts[row].ids)
            groups.append({"file": part.origin, "record": number, "prompt": prompt, "samples": samples})
        return groups


def _mean(values: list[Any]) -> float:
    return math.fsum(values) / max(1, len(values))
