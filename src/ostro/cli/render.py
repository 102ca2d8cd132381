"""Each command's result, in words."""

from __future__ import annotations

import os
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ostro.analysis.verdict import Verdict
    from ostro.api import (
        Audit,
        Comparison,
        Diagnosis,
        Exported,
        Plan,
        Prepared,
        Replay,
        ScalingLaw,
        SeenBatch,
        SlurmJob,
        Status,
        Sweep,
        TrainResult,
        Verification,
    )

Lines = Iterator[str]


def table(rows: Sequence[Sequence[Any]]) -> Lines:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip()


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if 0.01 <= abs(value) < 1e5 else f"{value:.3g}"
    if isinstance(value, int):
        return f"{value:,}" if value < 10**12 else f"{value:.4g}"
    return "unknown" if value is None else str(value)


def short_path(path: str) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path


def _indented(text: str) -> Lines:
    return (f"    {line}" for line in text.split("\n"))


def trained(result: TrainResult) -> Lines:
    run = shlex.quote(short_path(result.run_dir))
    if not result.finished:
        yield f"Saved at step {result.step} of {result.steps} ({result.reason}). To go on: ostro train {run}"
        return
    yield f"Finished {result.steps:,} steps: {result.tokens:,} tokens and {result.flops:.3g} FLOPs."
    yield f"Fingerprint of the weights: {result.fingerprint}"
    for name, loss in result.validation.items():
        yield f"Validation loss ({name}): {_cell(loss)}"
    if result.sample:
        yield "\nA sample:"
        yield from _indented(result.sample)
    yield "\nTry next:"
    if result.report:
        yield f"  open {shlex.quote(short_path(result.report))} in a browser"
    yield f'  ostro generate {run} {"--chat" if _trains_on_chats(result) else "--prompt"} "..."'
    yield f"  ostro export {run} {shlex.quote(Path(result.run_dir).name + '-model')}"
    if Path(result.run_dir).name == "quickstart":
        yield "  ostro train quickstart data.train=my-text.txt run_dir=runs/mine"


def _trains_on_chats(result: TrainResult) -> bool:
    from ostro.runs.folder import RunFolder  # which the other commands need not wait for

    return any(source.chat for source in RunFolder(result.run_dir).recipe.data.train)


def diagnosed(result: Diagnosis) -> Lines:
    width = max(len(check.name) for check in result.checks)
    for check in result.checks:
        status = check.status.replace("failed", "FAILED")
        lead = f"  {status:7}  {check.name:{width}}  "
        for text in filter(None, (*check.measured.splitlines(), check.advice)):
            lines = textwrap.wrap(text, 120 - len(lead), break_long_words=False, break_on_hyphens=False)
            for line in lines:
                yield lead + line
                lead = " " * len(lead)
    verdict = "Passed." if result.passed else "FAILED."
    for status, label in (("failed", "To mend"), ("warning", "To look at"), ("skipped", "Not tested")):
        if names := [check.name for check in result.checks if check.status == status]:
            verdict += f" {label}: {', '.join(names)}."
    yield verdict


def prepared(result: Prepared) -> Lines:
    yield f"Training data, in a vocabulary of {result.vocab_size:,}:"
    rows = [
        [s.name, s.files, ", ".join(s.fields) or "-", s.documents, s.tokens, s.epochs, s.skipped, s.empty]
        for s in result.sources
    ]
    yield from table([["source", "files", "field", "documents", "tokens", "epochs", "skipped", "empty"], *rows])
    for name, tokens in result.validation.items():
        yield f"Validation ({name}): {tokens:,} tokens"


def batch(result: SeenBatch) -> Lines:
    for number, sequence in enumerate(result.sequences, 1):
        yield f"=== Step {result.step}, sequence {number} of {len(result.sequences)}, from {sequence.source}"
        for passage in sequence.documents:
            counted = f"; {sum(passage.targets)} of {len(passage.tokens)} tokens are ⟦targets⟧" if passage.parts else ""
            yield f"--- {place_in(passage.file, passage.record)}{counted}"
            parts = enumerate(passage.parts or [passage.text])
            yield "".join(f"⟦{part}⟧" if index % 2 else part for index, part in parts)


def place_in(file: str, record: int | None) -> str:
    return short_path(file) + ("" if record is None else f", record {record}")


def _bytes(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def _duration(hours: float) -> str:
    if hours >= 72:
        return f"{hours / 24:,.1f} days"
    if hours >= 1:
        return f"{hours:.1f} hours"
    return f"{60 * hours:.0f} minutes" if hours >= 2 / 60 else "under 2 minutes"


def planned(plan: Plan) -> Lines:
    memory = {part: _bytes(size) for part, size in plan.memory_per_rank.items() if size}
    total = memory.pop("total")
    sent, disk = ({key: _bytes(size) for key, size in each.items()} for each in (plan.bytes_per_step, plan.disk))
    shares = {cause: hours / plan.hours for cause, hours in plan.hours_by_cause.items()}
    ways = {"replicas": plan.replicas, "tensor": plan.tensor, "context": plan.context}
    layout = [f"shard: {plan.shard}", f"reduce: {plan.reduce}", *(f"{key}: {n}" for key, n in ways.items() if n > 1)]
    rows = [
        ["parameters", f"{plan.parameters:,} ({plan.non_embedding_parameters:,} without embeddings)"],
        *([["active parameters", f"{plan.active_parameters:,}"]] if plan.active_parameters < plan.parameters else []),
        ["FLOPs per token", f"{plan.flops_per_token:,} at {plan.seq_len:,} tokens a sequence"],
        ["run", f"{plan.steps:,} steps, {plan.tokens:,} tokens, {plan.flops:.4g} FLOPs"],
        ["layout", f"{plan.ranks} x {plan.gpu} on {plan.nodes} node(s); " + ", ".join(layout)],
        *([["layers in each stage", ", ".join(map(str, plan.stages))]] if len(plan.stages) > 1 else []),
        [
            "micro-batch",
            f"{plan.micro_batch_size} sequence(s) in {plan.precision}, {plan.accumulation} for a rank in a step",
        ],
        ["memory per rank", f"about {total} of {plan.gpu_memory / 2**30:.0f} GiB"],
        *([f"  {part}", size] for part, size in memory.items()),
        ["sent by a rank in a step", f"{sent['inside_node']} inside its node, {sent['between_nodes']} between nodes"],
        ["disk", f"up to {disk['checkpoints']} of checkpoints, and {disk['tokens']} for one epoch of as many tokens"],
        ["time", f"{_duration(plan.hours)} at {plan.utilisation:.0%} of the dense bf16 peak while computing"],
        *([f"  {cause}", f"{share:.0%}"] for cause, share in shares.items() if share >= 0.005),
    ]
    yield from table(rows)
    if plan.idle_ranks:
        yield f"{plan.idle_ranks} ranks would never have a micro-batch."
    if plan.memory_per_rank["total"] > plan.gpu_memory:
        yield f"This {'will' if plan.memory_per_rank['total'] > 1.5 * plan.gpu_memory else 'may'} not fit."
    if plan.recommended is None:
        yield "No layout fits these GPUs with room to spare. Try a larger --nproc."
    elif plan.recommended:
        yield f"Recommended for this cluster: {' '.join(plan.recommended)}"


def evaluated(results: list[dict[str, Any]]) -> Lines:
    yield f"{results[0]['name']}, window {results[0]['window']}: {results[0]['protocol']}"
    keys = [key for key in results[0] if key not in ("task", "name", "protocol", "window", "flops_non_embedding")]
    if len(results) == 1:
        yield from table([[key, results[0][key]] for key in keys])
    else:
        yield from table([keys, *([result[key] for key in keys] for result in results)])


def exported(results: list[Exported]) -> Lines:
    for each in results:
        step = "" if each.step is None else f" from step {each.step}"
        average = f" ({each.averaged})" if each.averaged else ""
        line = f"Wrote {each.path}, a {each.architecture}{step}{average}."
        if each.max_abs_diff is not None:
            line += f" transformers gives the same logits to {each.max_abs_diff:.1e}."
        yield line


def verified(result: Verification) -> Lines:
    yield f"{'Passed' if result.passed else 'FAILED'} against {result.reference}, over {result.positions:,} positions."
    worst = result.kl_per_position.index(result.max_kl)
    rows = [
        ["KL", f"max {result.max_kl:.2e} (position {worst}), mean {result.mean_kl:.2e}"],
        ["largest logit difference", f"{result.max_abs_diff:.2e}"],
        ["top-1 agreement", f"{result.top1_agreement:.2%}"],
    ]
    largest: dict[str, tuple[float, str]] = {}
    for name, error in result.sub_block_errors.items():
        kind = name.rpartition(".")[2]
        largest[kind] = max(largest.get(kind, (-1.0, "")), (error, name))
    yield from table(
        rows + [[f"relative error, {kind}", f"{error:.1e} ({name})"] for kind, (error, name) in largest.items()]
    )
    if result.first_divergence:
        error = result.sub_block_errors[result.first_divergence]
        yield f"The first to differ is {result.first_divergence}, by {error:.1e}."


def compared(result: Comparison) -> Lines:
    if result.identical:
        one_end, other_end = result.last_steps
        lengths = "" if one_end == other_end else f" that both have (they end at steps {one_end} and {other_end})"
        yield f"The runs are identical over the {result.steps_compared:,} steps{lengths}."
        return
    yield f"The runs part at step {result.first_differing_step}:"
    yield from table([[key, str(one), str(other)] for key, (one, other) in result.differing.items()])
    yield "Likely cause:"
    yield from (f"  {cause}" for cause in result.likely_causes)


def replayed(result: Replay) -> Lines:
    verdict = "the same bits as recorded" if result.reproduced else "NOT the bits that were recorded"
    yield f"Step {result.step}, attempt {result.attempt}, rerun from step {result.checkpoint}: {verdict}."
    skipped = f"; skipped: {result.skipped}" if result.skipped else ""
    yield f"Loss {result.loss:.4f}, gradient norm {result.grad_norm:.4g}{skipped}."
    yield from result.notes
    if result.first_non_finite:
        yield f"First non-finite: {result.first_non_finite}, in the {result.direction} pass."
    yield from _verdict(result.verdict)
    for title, entries in (("Layers", result.unusual_layers), ("Parameters", result.unusual_parameters)):
        if entries:
            yield f"\n{title} furthest from their healthy past (root mean square):"
            yield from table([["name", "of", "now", "usual"], *(list(entry.values()) for entry in entries)])
    if documents := result.verdict.documents:
        yield f"\nDocuments of step {documents[0]['step']} that healthy weights find most unusual:"
    elif result.verdict.cause in ("none", "unknown"):  # under another cause they are innocent
        documents = result.documents
        yield "\nDocuments with the highest loss:"
    for each in documents:
        yield f"  {place_in(each['file'], each['record'])}: loss {each['loss']:.3f} over {each['targets']} tokens"
        yield f"    {each['text'][:200]!r}"


def _verdict(verdict: Verdict) -> Lines:
    if verdict.cause == "none":
        yield f"\nVerdict: no trouble. {verdict.summary}"
        return
    cause: str = verdict.cause
    if cause != "unknown":
        cause += " (confident)" if verdict.confident else " (likely)"
    yield f"\nVerdict: {cause}. The trouble began at step {verdict.began_at}."
    yield verdict.summary
    yield from (f"  - {line}" for line in verdict.evidence)
    if verdict.experiments:
        yield ""
        yield from table(
            [["experiment", "loss", "gradient norm"], *(list(each.values()) for each in verdict.experiments)]
        )


def audited(result: Audit) -> Lines:
    scope = f"{result.steps_checked:,} of {result.steps:,} steps, in {len(result.stretches):,} stretch(es)"
    if result.passed:
        yield f"Passed: {scope}, give the bits that are on record and in the checkpoints."
    else:
        yield f"FAILED at step {result.first_differing_step}: {result.problem}."
        yield f"{scope}, hold."
    yield from result.notes


def status(result: Status) -> Lines:
    rows = [["run", "state", "step", "loss", "time left", "checkpoint", "interventions"]]
    for run in result.runs:
        left = _duration(run.seconds_left / 3600) if run.seconds_left else "-"
        steps, loss, saved = ("-" if each is None else _cell(each) for each in (run.steps, run.loss, run.checkpoint))
        events = ", ".join(f"{count} x {kind}" for kind, count in run.interventions.items()) or "-"
        rows.append([short_path(run.run_dir), run.state, f"{run.step:,}/{steps}", loss, left, saved, events])
    yield from table(rows)
    for run in result.runs:
        if run.detail and run.state in ("failed", "stalled"):
            yield f"\n{short_path(run.run_dir)}: {run.detail}"


def swept(result: Sweep) -> Lines:
    from ostro.analysis.sweep_tables import group_table, run_table

    if result.runs:
        yield from table(run_table(result))
    if result.groups:
        yield "\nOver seeds:"
        yield from table(group_table(result))
    yield ""
    yield from (f"{Path(run.run_dir).name}: {run.error}" for run in result.runs if run.error)
    yield from result.notes
    if not result.finished:
        yield "Not all runs have ended. The command that began the sweep goes on with it."
    yield f"To see the curves: ostro report {shlex.quote(short_path(result.folder))}"


def fitted(law: ScalingLaw) -> Lines:
    yield f"L = E + A / N^alpha + B / D^beta, fitted to {law.points} points:"
    rows = [[name, getattr(law, name), *interval] for name, interval in law.intervals.items()]
    yield from table([["", "fit", "5%", "95%"], *rows])
    if best := law.best:
        low, high = best.parameters_interval
        yield f"Best for {best.flops:.3g} FLOPs: {best.parameters:.3g} parameters ({low:.2g} to {high:.2g})"
        yield f"on {best.tokens:.3g} tokens, for a loss of {best.loss:.4f}."
    if not law.reliable:
        yield "These points cannot support a firm fit."
    yield from law.caveats
    yield f"Plot: {law.plot}"


def slurm(job: SlurmJob) -> Lines:
    if job.job_id:
        yield f"Submitted {job.script} as job {job.job_id}."
    else:
        yield f"Wrote {job.script}. To submit it: sbatch {shlex.quote(short_path(job.script))}"
    if job.runs:
        folder = shlex.quote(short_path(str(Path(job.runs[0]).parent)))
        yield f"It is an array of {len(job.runs):,} runs. To see how they stand: ostro sweep {folder}"
