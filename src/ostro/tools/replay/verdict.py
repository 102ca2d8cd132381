"""The rules by which a replay names the cause of a step's trouble. Imports no torch.

Every rank follows them with the same numbers, and so asks for the same experiments.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from ostro.tools.replay.findings import MIN_PAST, Mismatch, ReplayFindings, Score, Trouble

if TYPE_CHECKING:
    from ostro.tools.replay.experiments import Reruns

Cause = Literal["data", "learning rate", "attention logits", "overflow", "hardware", "unknown", "none"]
MIN_HARM = 0.1  # nats that weights have lost on the other batches
PLAIN_HARM = 0.5  # counts however high the step's own loss is
LARGE_LOGIT = 100
LOGIT_GROWTH = 5  # times the healthy value
LR_RISE = 1.5  # times the healthy median
SHRUNK = 0.7  # of the weights' norm
NEAR_ONSET = 3  # steps


@dataclass(frozen=True)
class Verdict:
    cause: Cause
    confident: bool  # an experiment has borne it out, and nothing else that was seen explains it
    began_at: int | None
    summary: str
    evidence: list[str] = field(default_factory=list)
    experiments: list[dict[str, Any]] = field(default_factory=list)  # experiment, loss, grad_norm
    documents: list[dict[str, Any]] = field(default_factory=list)  # at fault: step, file, record, loss, targets, text


def verdict_of(found: ReplayFindings, experiments: "Reruns | None") -> Verdict:
    """Name the cause of a step's trouble. With no `experiments`, it rests on what has been found so far."""
    if found.mismatch and not (found.trouble and found.trouble_recurs):
        return _other_bits(found, found.mismatch, experiments)
    if found.trouble is None:
        return Verdict("none", False, None, "Nothing sets this step apart from the run's past.")
    return _Inquiry(found, found.trouble, experiments).verdict()


def _other_bits(found: ReplayFindings, mismatch: Mismatch, experiments: "Reruns | None") -> Verdict:
    step = mismatch.step
    evidence = []
    if found.trouble:
        evidence.append(f"On record, {found.trouble.symptom} at step {found.step}. In the replay it is not.")
    if mismatch.kind == "tokens":
        summary = f"The tokens of step {step} are not those that the run had: a token file or the cache has changed."
        return Verdict("data", True, step, summary, evidence)
    if mismatch.kind == "set-up":
        summary = f"The replay parts from the record at step {step}, and may do so only because its set-up differs."
        return Verdict("unknown", False, step, summary, evidence)
    evidence.append(f"The bits differ from step {step} on, though the recipe, the tokens and the set-up are the same.")
    if experiments and experiments.fingerprint_at(step) != mismatch.fingerprint:
        if found.has_own_code:
            summary = "Two replays disagree with each other, as they do if a model or a plug-in keeps state of its own."
            return Verdict("unknown", False, step, summary, evidence)
        summary = "Two replays disagree with each other, so this machine may be at fault. Run `ostro doctor` on it."
        return Verdict("hardware", False, step, summary, evidence)
    if experiments:
        evidence.append("A second replay gives the bits of the first.")
    summary = f"The run computed step {step} wrongly. Run `ostro doctor` on its machines, and fork from before that."
    return Verdict("hardware", bool(experiments) and not found.has_own_code, step, summary, evidence)


class _Inquiry:
    """The search for a cause: are the weights harmed, or is it only this batch? If they are, what would prevent it?"""

    def __init__(self, found: ReplayFindings, trouble: Trouble, experiments: "Reruns | None") -> None:
        self.found = found
        self.trouble = trouble
        self.experiments = experiments
        self.evidence = _observations(found, trouble)
        self.scores: list[dict[str, Any]] = []
        self._note(f"these weights, this batch (step {found.step})", found.recorded)
        self._note("these weights, other batches", found.other_batches)
        self._note(f"the weights of step {found.healthy_step}, this batch", found.healthy_this_batch)
        self._note("healthy weights, other batches", found.healthy_other_batches)

    def verdict(self) -> Verdict:
        found = self.found
        this, others = found.recorded, found.other_batches
        if self.experiments and (wide := self.experiments.in_fp32()):
            self._note("these weights in fp32, this batch", wide[0])
            self._note("these weights in fp32, other batches", wide[1])
            this, others = wide
            level = math.inf if self.trouble.level is None else self.trouble.level
            if math.isfinite(sum(this)) and this.loss <= level + self.trouble.margin and not self._harm(this, others):
                return self._overflow_of_fp16()
        if harm := self._harm(this, others):
            how = f"the loss is {harm:.3g} higher than it was" if math.isfinite(harm) else "they are not finite either"
            self.evidence.append(f"The weights are harmed: on other batches {how}.")
            return self._harmed_weights(harm)
        if found.step in found.odd_batches:
            self.evidence.append("The weights are sound on other batches, and earlier weights fail on this one too.")
            summary = f"The batch of step {found.step} is unlike the rest. The weights are unharmed."
            return self._verdict("data", math.isfinite(sum(this)), summary, bad_step=found.step)
        if found.out_of_range and found.first_non_finite:
            return self._verdict("overflow", False, f"A value outgrows its precision in {found.first_non_finite[0]}.")
        return self._unknown()

    def _harm(self, this: Score, others: Score | None) -> float:
        """Return the loss that the weights gained on the other batches, if that is a fair part of the step's excess."""
        healthy = self.found.healthy_other_batches
        level = self.trouble.level
        if others is None or healthy is None or level is None or math.isinf(sum(healthy)):
            return 0.0
        harm = _loss_gained(others, healthy)
        return harm if harm > min(max(abs(this.loss - level) / 3, MIN_HARM), PLAIN_HARM) else 0.0

    def _overflow_of_fp16(self) -> Verdict:
        self.evidence.append("The same weights and batch are sound in fp32.")
        if math.isfinite(self.found.recorded.loss):
            summary = "The scaled gradient overflows fp16. The loss scale halves by itself, down to 1; bf16 needs none."
        else:
            place = f" in {self.found.first_non_finite[0]}" if self.found.first_non_finite else ""
            summary = f"A value outgrows fp16{place}. Go on in a fork with train.precision=bf16."
        return self._verdict("overflow", True, summary)

    def _harmed_weights(self, harm: float) -> Verdict:
        found, trouble, experiments = self.found, self.trouble, self.experiments
        odd = found.learned_from if min(found.learned_from, default=math.inf) < trouble.onset + NEAR_ONSET else []
        logits_grew = bool(found.logits and found.logits.value >= max(LARGE_LOGIT, LOGIT_GROWTH * found.logits.usual))
        if experiments is None:
            return self._unknown()
        lr_rose = trouble.peak_lr >= LR_RISE * trouble.lr

        if odd and self._cures(f"without {_steps(odd)}", experiments.rerun_without(odd), harm):
            summary = f"Learning from {_steps(odd)} harmed the weights. Fork from before that, with guard.skip_steps."
            return self._verdict("data", True, summary, bad_step=odd[0])
        if logits_grew and self._cures("with queries and keys frozen", experiments.rerun_with_qk_frozen(), harm):
            summary = (
                "The attention logits grew until the model failed. Use model.qk_norm or model.attention_cap, or lower "
                "the learning rate of the queries and keys."
            )
            return self._verdict("attention logits", not lr_rose, summary)
        if found.weights_ratio is not None and found.weights_ratio < SHRUNK:
            summary = "The weights have shrunk, as they do if optim.weight_decay times the learning rate is too large."
            return self._verdict("unknown", False, summary)
        # With no healthy past, nothing says how far the learning rate is too high.
        factor = 0.1 * min(1.0, trouble.lr / trouble.peak_lr) if trouble.lr and trouble.peak_lr else 0.1
        for lower in (factor, factor / 1e2, factor / 1e5) if len(trouble.healthy) < MIN_PAST else (factor,):
            score = experiments.rerun_with_lr(lower)
            if self._cures(f"with the learning rate times {lower:.2g}", score, harm):
                # A low enough learning rate avoids any harm from the updates, so that alone proves little.
                assert found.healthy_other_batches is not None
                holds = score.loss <= found.healthy_other_batches.loss + MIN_HARM / 2
                summary = "The updates are too large. Lower optim.lr, or lengthen optim.warmup_steps."
                return self._verdict("learning rate", lr_rose and holds and not (odd or found.has_own_code), summary)
        return self._unknown()

    def _cures(self, change: str, score: Score | None, harm: float) -> bool:
        assert self.experiments is not None and self.found.healthy_other_batches is not None
        if score is None:
            return False
        self._note(f"rerun {change}, other batches", score)
        cured = _loss_gained(score, self.found.healthy_other_batches) < min(harm / 3, PLAIN_HARM)
        outcome = "stay sound" if cured else "are harmed all the same"
        self.evidence.append(f"Rerun from step {self.experiments.start} {change}, the weights {outcome}.")
        return cured

    def _unknown(self) -> Verdict:
        if self.experiments is None:
            return self._verdict("unknown", False, "Without the experiments, nothing here names a cause.")
        if not self.trouble.healthy:
            return self._verdict("unknown", False, "The run has no healthy past to compare this step with.")
        return self._verdict("unknown", False, "No experiment singles out the data, the learning rate or attention.")

    def _verdict(self, cause: Cause, confident: bool, summary: str, bad_step: int | None = None) -> Verdict:
        documents = [] if bad_step is None else self.found.odd_documents[bad_step]
        confident = confident and self.found.mismatch is None
        return Verdict(cause, confident, self.trouble.onset, summary, self.evidence, self.scores, documents)

    def _note(self, experiment: str, score: Score | None) -> None:
        if score is not None:
            self.scores.append({"experiment": experiment, **score._asdict()})


def _observations(found: ReplayFindings, trouble: Trouble) -> list[str]:
    """List what differs from the healthy past, whatever the cause."""
    lines = [f"At step {found.step} {trouble.symptom}."]
    if trouble.healthy:
        lines[0] = (
            f"At step {found.step} {trouble.symptom}: the loss is {found.recorded.loss:.3g} and the gradient norm "
            f"{found.recorded.grad_norm:.3g}, against {trouble.loss:.3g} and {trouble.norm:.3g} before step "
            f"{trouble.onset}."
        )
        if trouble.peak_lr >= LR_RISE * trouble.lr:
            lines.append(f"The learning rate had risen to {trouble.peak_lr:.3g}, from a median of {trouble.lr:.3g}.")
    lines += [change for step, change in found.changes.items() if abs(step - trouble.onset) <= 4 * NEAR_ONSET]
    for what, growth in (("largest attention logit", found.logits), ("residual stream's RMS", found.residual)):
        if growth and growth.value >= LOGIT_GROWTH * growth.usual > 0:
            lines.append(f"The {what} is {growth.value:.3g} in {growth.name}, against a healthy {growth.usual:.3g}.")
    if found.weights_ratio is not None and found.weights_ratio < SHRUNK:
        lines.append(f"The weights' norm is {found.weights_ratio:.2g} of what it was.")
    if found.odd_batches and found.healthy_other_batches:
        step, score = min(found.odd_batches.items())
        lines.append(
            f"Healthy weights find {_steps(list(found.odd_batches))} unlike the rest: step {step} has a loss of "
            f"{score.loss:.3g} and a gradient norm of {score.grad_norm:.3g}, against "
            f"{found.healthy_other_batches.loss:.3g} and {found.healthy_other_batches.grad_norm:.3g}."
        )
    return lines


def _loss_gained(score: Score, healthy: Score) -> float:
    """Return the rise in the loss, or infinity if the gradient is not finite.

    Weights so large that a norm overflows put out zeros, whose loss is that of a new model. The gradient tells.
    """
    return score.loss - healthy.loss if math.isfinite(score.grad_norm) else math.inf


def _steps(steps: list[int]) -> str:
    if len(steps) == 1:
        return f"the batch of step {steps[0]}"
    return f"{len(steps)} batches of steps {min(steps)} to {max(steps)}"
