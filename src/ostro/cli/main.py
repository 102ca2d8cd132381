"""The `ostro` command. Each subcommand calls one function of `ostro.api`."""

import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import asdict, is_dataclass
from functools import partial
from importlib import import_module
from json import loads
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from ostro import __version__, api
from ostro.cli.display import TextStream, is_main, showing_log
from ostro.errors import InputError, Interrupted, OstroError
from ostro.files import to_json
from ostro.progress import printable


class HintingCommand(TyperCommand):
    """A command that lists its options after an unknown one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        runs_plugins = any(each.name == "trust_code" for each in self.params)
        if not runs_plugins:  # so there is nothing to allow, and the flag is harmless
            args = [each for each in args if each != "--trust-code"]
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # the class of a usage error is private to typer
            message = getattr(error, "message", "")
            if message.startswith(("No such option", "Got unexpected extra")):
                vars(error).update(message=f"{message}\n{self._hint()}", possibilities=None)
            raise

    def _hint(self) -> str:
        flags = [each.opts[0] for each in self.params if each.param_type_name == "option"]
        hint = f"The options of {self.name} are {', '.join(flags)}."
        if any(each.name in ("overrides", "grid") for each in self.params):
            hint += " A recipe's key takes no dashes: write train.steps=100 or run_dir=runs/mine."
        return hint


_SETTINGS: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None, "pretty_exceptions_enable": False}
app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]}, **_SETTINGS)
launch = typer.Typer(help="Write a script for a cluster's scheduler.", **_SETTINGS)
app.add_typer(launch, name="launch")
command = partial(app.command, cls=HintingCommand)

Recipe = Annotated[str, Argument(help="A YAML file, a run folder, or a shipped recipe such as quickstart.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as optim.lr=1e-3.")]
Model = Annotated[
    str, Argument(help="A run folder, one of its checkpoints, a Hugging Face folder, a URL of one, or a hub id.")
]
Run = Annotated[str, Argument(help="A run folder.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Nproc = Annotated[int | None, Option(min=1, help="Processes. Default: enough to fill the cores or the GPUs.")]
Step = Annotated[int | None, Option(min=0, help="A run's checkpoint. Default: the last.")]
Field = Annotated[str | None, Option(help="The field or column of --data that holds the text.")]
TrustCode = Annotated[bool, Option("--trust-code", help="Run the plug-ins of a run that is not yours.")]
RankBy = Annotated[str | None, Option(help="A validation set or a task's metric, such as lambada:accuracy.")]
AllCheckpoints = Annotated[bool, Option("--all-checkpoints", help="Every checkpoint of a run.")]


def _run(
    function: Callable[..., Any],
    *arguments: Any,
    json: bool,
    as_text: Callable[[Any], Iterable[str]] | None = None,
    as_json: Callable[[Any], Any] = lambda result: result,
    **options: Any,
) -> Any:
    """Call a function of the API and print its result, as JSON or in the words of its module's `describe`.

    A command's parameters have the names of its function's, so most pass their `locals()`. One that is None keeps the
    function's default. Standard output holds only the result, whatever libraries print.
    """
    with showing_log(), redirect_stdout(sys.stderr):
        try:
            result = function(*arguments, **{name: value for name, value in options.items() if value is not None})
        except Interrupted as stop:
            result = stop.result
    if is_main() and json:
        value = as_json(result)
        _print(to_json(asdict(value) if is_dataclass(value) and not isinstance(value, type) else value))
    elif is_main():
        describe = as_text or import_module(function.__module__).describe
        _print(printable("\n".join(describe(result))))
    return result


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        # A terminal that has closed is no failure of the work. A file that cannot be written is.
        if error.errno != errno.EIO or not stat.S_ISCHR(os.fstat(sys.stdout.fileno()).st_mode):
            raise
        for stream in (sys.stdout, sys.stderr):  # or Python would fail to flush them at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _fail_unless(passed: bool) -> None:
    if not passed:
        time.sleep(0 if is_main() else 2)  # torchrun ends every rank when one fails; let the main one print
        raise typer.Exit(1)


def _recipes_and_grid(first: str, rest: list[str]) -> tuple[str | list[str], list[str]]:
    more = [each for each in rest if "=" not in each or "/" in each.partition("=")[0]]
    return [first, *more] if more else first, [each for each in rest if each not in more]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ostro {__version__}")
        raise typer.Exit


@app.callback()
def _ostro(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Pretrain language models, with the same bits on any number of processes."""


@command()
def train(
    recipe: Recipe,
    overrides: Overrides = None,
    nproc: Nproc = None,
    stop_at: Annotated[int | None, Option(min=0, help="Save and exit at this step; the schedule stays.")] = None,
    profile: Annotated[bool, Option("--profile", help="Write a trace of a few steps in the run folder.")] = False,
    restarts: Annotated[int, Option(min=0, help="Resume so many times after a crash, a hang or corruption.")] = 0,
    recompute_from: Annotated[
        int | None, Option(min=0, help="After silent corruption: go back to this step's checkpoint, unchecked.")
    ] = None,
    trust_code: TrustCode = False,
    json: Json = False,
) -> None:
    """Train a model. The same command again resumes it."""
    _run(api.train, **locals())


@command()
def status(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Run folders, or folders of them.")], json: Json = False
) -> None:
    """Show how runs stand: running, stalled, stopped, failed or finished."""
    _run(api.status, *runs, json=json)


@command()
def doctor(
    recipe: Annotated[str | None, Argument(help="A recipe to try the first steps of. Default: a small model.")] = None,
    overrides: Overrides = None,
    nproc: Nproc = None,
    trust_code: TrustCode = False,
    json: Json = False,
) -> None:
    """Test this machine, or a recipe on it: bitwise reproducibility, matmuls and collectives."""
    if recipe and "=" in recipe and not Path(recipe).exists():
        overrides = [recipe, *(overrides or ())]
        recipe = None
    _fail_unless(_run(api.doctor, **locals()).passed)


@command()
def prepare(recipe: Recipe, overrides: Overrides = None, trust_code: TrustCode = False, json: Json = False) -> None:
    """Tokenize a recipe's data into the cache."""
    _run(api.prepare, **locals())


@command()
def batch(
    run: Run, step: Annotated[int, Option(help="The step, from 1.")], trust_code: TrustCode = False, json: Json = False
) -> None:
    """Print the text that a step saw."""
    _run(api.batch, **locals())


@command()
def trace(
    run: Run,
    text: Annotated[list[str] | None, Option(help="The text to find. It may be given several times.")] = None,
    file: Annotated[
        str | None, Option(help="A file of texts, such as a benchmark; in plain text, a line each.")
    ] = None,
    field: Annotated[str | None, Option(help="The field or column of --file that holds the texts.")] = None,
    limit: Annotated[int, Option(min=1, help="The most matches to list for each text.")] = 10_000,
    trust_code: TrustCode = False,
    json: Json = False,
) -> None:
    """Find the steps that trained on a text, in a run and in those that it was forked from."""
    _fail_unless(_run(api.trace, **locals()).complete)


@command()
def plan(
    subject: Annotated[str, Argument(metavar="RECIPE|MODEL", help="Also a config.json or a preset's name.")],
    overrides: Overrides = None,
    nproc: Annotated[int | None, Option(min=1, help="Ranks, over all machines. Default: the fewest.")] = None,
    gpu: Annotated[str, Option(help="The kind of GPU.")] = "h100",
    utilisation: Annotated[float, Option(help="The MFU that you expect: the share of its peak FLOP/s.")] = 0.4,
    gpus_per_node: Annotated[int, Option(min=1, help="GPUs in each machine.")] = 8,
    bandwidth: Annotated[float, Option(help="Gb/s that each GPU can send to other machines.")] = 400,
    node_bandwidth: Annotated[float, Option(help="Gb/s that each GPU can send inside its machine.")] = 3600,
    trust_code: TrustCode = False,
    json: Json = False,
) -> None:
    """Count parameters, FLOPs, memory, network, disk and time, and recommend a layout."""
    _run(api.plan, **locals())


@command("eval")
def evaluate(
    model: Model,
    task: Annotated[str, Option(help="Such as perplexity, wikitext, lambada or lm-eval:NAME.")] = "perplexity",
    data: Annotated[str | None, Option(help="The text. Default for wikitext and lambada: the public set.")] = None,
    field: Field = None,
    limit: Annotated[int | None, Option(min=1, help="Score only the first so many items.")] = None,
    window: Annotated[int | None, Option(min=1, help="Tokens seen at once. Default: as trained.")] = None,
    stride: Annotated[int | None, Option(min=1, help="perplexity: new tokens scored in each window.")] = None,
    step: Step = None,
    all_checkpoints: AllCheckpoints = False,
    per_item: Annotated[bool, Option("--per-item", help="Also give each item's score.")] = False,
    rank_by: RankBy = None,
    plugin: Annotated[list[str] | None, Option(help="A file that registers the task. May be repeated.")] = None,
    nproc: Nproc = None,
    trust_code: TrustCode = False,
    json: Json = False,
) -> None:
    """Score a model on a task, or score and rank the runs of a sweep."""
    from ostro.runs.sweep_folder import SweepFolder

    options: dict[str, Any] = {"field": field, "limit": limit, "window": window, "stride": stride, "nproc": nproc}
    options |= {"trust_code": trust_code, "plugins": plugin, "per_item": per_item, "step": step, "json": json}
    if SweepFolder(model).exists() and not (all_checkpoints or per_item):
        _run(api.evaluate_sweep, model, task, data, rank_by=rank_by, **options)
    elif rank_by:
        raise InputError("--rank-by goes with a sweep's folder, and not with --all-checkpoints or --per-item.")
    elif all_checkpoints and step is not None:
        raise InputError("Ask for one step or for all checkpoints, not both.")
    elif all_checkpoints:
        _run(api.evaluate_checkpoints, model, task, data, as_json=lambda results: {"checkpoints": results}, **options)
    else:
        _run(api.evaluate, model, task, data, **options)


@command()
def generate(
    model: Model,
    prompt: Annotated[str, Option(help="The text to go on from.")] = "",
    chat: Annotated[str | None, Option(help="A user's message to answer, through the chat template.")] = None,
    messages: Annotated[Path | None, Option(help="A JSON file with a whole chat to answer.")] = None,
    system: Annotated[str | None, Option(help="The chat's system message.")] = None,
    max_tokens: Annotated[int, Option(min=0, help="The most tokens to add.")] = 128,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, Option(min=1, help="Draw from only this many of the likeliest.")] = None,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Another seed gives another sample.")] = 0,
    step: Step = None,
    trust_code: TrustCode = False,
    json: Json = False,
) -> None:
    """Sample text from a model, or its answer to a chat. The text is printed as it is made."""
    if messages and chat is not None:
        raise InputError("Give --chat or --messages, not both.")
    options: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "seed": seed}
    options |= {"chat": _read_chat(messages) if messages else chat, "system": system, "step": step}
    stream = None if json or not is_main() else TextStream(prompt)
    options["as_text"] = lambda _: [stream.unwritten if stream else ""]
    options["as_json"] = lambda text: {"prompt": prompt, "completion": text, "text": prompt + text}
    _run(api.generate, model, prompt, stream=stream, trust_code=trust_code, json=json, **options)


def _read_chat(file: Path) -> Any:
    try:
        return loads(file.read_bytes()) or []
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} should hold one chat as JSON, such as a list of messages: {error}.") from None


@command()
def export(
    model: Model,
    out: Annotated[str, Argument(help="The folder to write, or a URL.")],
    step: Step = None,
    all_checkpoints: AllCheckpoints = False,
    average: Annotated[int | None, Option(min=1, metavar="N", help="The mean of the last N checkpoints.")] = None,
    ema: Annotated[bool, Option("--ema", help="The moving average that train.ema_decay has kept.")] = False,
    dtype: Annotated[str | None, Option(help="fp32, bf16 or fp16. Default: as stored.")] = None,
    push: Annotated[str | None, Option(metavar="OWNER/NAME", help="Also upload to this hub repository.")] = None,
    verify: Annotated[bool, Option("--verify/--no-verify", help="Compare the export with transformers.")] = True,
    trust_code: TrustCode = False,
    json: Json = False,
) -> None:
    """Write a Hugging Face folder."""
    _run(
        api.export,
        as_json=lambda written: {"checkpoints": list(map(asdict, written))} if all_checkpoints else written[0],
        **locals(),
    )


@command()
def verify(
    model: Model,
    against: Annotated[str | None, Option(help="The model that transformers runs. Default: the same.")] = None,
    golden: Annotated[str | None, Option(help="Golden logits in MaxText's format, in place of transformers.")] = None,
    write_golden: Annotated[str | None, Option(help="Also save transformers' logits as such a file.")] = None,
    data: Annotated[str | None, Option(help="Text to use in place of the built-in input.")] = None,
    field: Field = None,
    tokens: Annotated[int | None, Option(min=1, help="The input's length. Default: past the window.")] = None,
    max_kl: Annotated[float | None, Option(min=0, help="Default: 1e-3, or 1e-5 against a golden file.")] = None,
    step: Step = None,
    trust_code: TrustCode = False,
    json: Json = False,
) -> None:
    """Check that Ostro computes what transformers does."""
    _fail_unless(_run(api.verify, **locals()).passed)


@command()
def compare(
    run: Run,
    other: Run,
    task: Annotated[str, Option(help="What to judge them on; `none` only finds where they part.")] = "perplexity",
    data: Annotated[str | None, Option(help="The task's text. Default: the validation text of both.")] = None,
    trust_code: TrustCode = False,
    json: Json = False,
) -> None:
    """Find where two runs part and why, and if their recipes differ, which is better."""
    task = "" if task == "none" else task
    _fail_unless(_run(api.compare, **locals()).identical)


@command()
def replay(
    run: Run,
    step: Annotated[int, Option(min=1, help="The step, which may have been skipped, rolled back or fatal.")],
    attempt: Annotated[int | None, Option(min=0, help="0 is before any rollback. Default: the latest.")] = None,
    quick: Annotated[bool, Option("--quick", help="Leave out the reruns that test the verdict.")] = False,
    nproc: Nproc = None,
    trust_code: TrustCode = False,
    json: Json = False,
) -> None:
    """Rerun one step, and say what went wrong with it."""
    _fail_unless(_run(api.replay, **locals()).reproduced)


@command()
def audit(
    run: Run,
    sample: Annotated[int | None, Option(min=1, help="Only so many stretches between checkpoints, at random.")] = None,
    nproc: Nproc = None,
    trust_code: TrustCode = False,
    json: Json = False,
) -> None:
    """Recompute a run from its checkpoints, and check it against its record."""
    _fail_unless(_run(api.audit, **locals()).passed)


@command()
def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Run folders, or a sweep's folder.")],
    out: Annotated[str | None, Option(help="The page. Default: report.html, in the run's folder or here.")] = None,
    json: Json = False,
) -> None:
    """Write one HTML page on a run, or on several overlaid."""
    _run(api.report, *runs, out=out, json=json, as_text=lambda at: [f"Wrote {at}"], as_json=lambda at: {"path": at})


@command()
def sweep(
    recipe: Annotated[str, Argument(help="A recipe, or several; or only a sweep's folder, to see its table.")],
    grid: Annotated[
        list[str] | None, Argument(metavar="[KEY=A,B,C]...", help="Such as model.width=64,128 seed=0,1,2.")
    ] = None,
    nproc: Annotated[int | None, Option(min=1, help="Processes of each run. Default: an even share.")] = None,
    jobs: Annotated[int | None, Option(min=1, help="Runs at a time. Default: as many as fit; with --nproc, 1.")] = None,
    rank_by: RankBy = None,
    trust_code: TrustCode = False,
    json: Json = False,
) -> None:
    """Train every combination of some recipes and overrides, and rank them. The same command again resumes."""
    recipes, keys = _recipes_and_grid(recipe, grid or [])
    result = _run(api.sweep, recipes, keys, nproc=nproc, jobs=jobs, rank_by=rank_by, trust_code=trust_code, json=json)
    _fail_unless(all(run.state != "failed" for run in result.runs))


@command()
def scaling(
    sources: Annotated[list[str], Argument(metavar="RUN...|CSV", help="Runs, a sweep, or parameters,tokens,loss.")],
    flops: Annotated[float | None, Option(help="A budget to find the best size for, such as 1e21.")] = None,
    non_embedding: Annotated[bool, Option("--non-embedding", help="Leave embeddings out of runs' sizes.")] = False,
    out: Annotated[str, Option(help="The plot.")] = "scaling.html",
    json: Json = False,
) -> None:
    """Fit L = E + A / N^alpha + B / D^beta."""
    _run(api.scaling, *sources, flops=flops, non_embedding=non_embedding, out=out, json=json)


@launch.command(cls=HintingCommand)
def slurm(
    recipe: Recipe,
    overrides: Overrides = None,
    nodes: Annotated[int, Option(min=1, help="Machines.")] = 1,
    nproc: Annotated[int, Option(min=1, help="Processes, and GPUs, on each.")] = 8,
    time: Annotated[str, Option(help="The time limit of one job.")] = "24:00:00",
    sbatch: Annotated[
        list[str] | None, Option(help="A further option, as --sbatch=--partition=gpu. May be repeated.")
    ] = None,
    setup: Annotated[
        list[str] | None, Option(help="A shell command to run first, such as 'module load cuda'. May be repeated.")
    ] = None,
    restarts: Annotated[int, Option(min=0, help="Resumes in each job after a failure, before a requeue.")] = 3,
    out: Annotated[str | None, Option(help="The script. Default: train.sbatch in the run folder.")] = None,
    submit: Annotated[bool, Option("--submit", help="Also submit it.")] = False,
    gpu: Annotated[str, Option(help="The kind of GPU, whose memory the job must fit.")] = "h100",
    force: Annotated[bool, Option("--force", help="Go ahead even if it seems not to fit.")] = False,
    sweep: Annotated[bool, Option("--sweep", help="Take the arguments as a sweep's, and write an array.")] = False,
    jobs: Annotated[int | None, Option(min=1, help="--sweep: the most runs at a time.")] = None,
    trust_code: TrustCode = False,
    json: Json = False,
) -> None:
    """Write an sbatch script that requeues itself until the run is finished."""
    options = dict(locals())
    if sweep:
        options["recipe"], options["overrides"] = _recipes_and_grid(recipe, overrides or [])
    _run(api.launch_slurm, **options)


def main(arguments: list[str] | None = None) -> None:
    # Their own bars and notices would cross ours.
    for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
        os.environ.setdefault(name, "1")
    try:
        app(arguments, prog_name="ostro")
    except OstroError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        if not error.filename:
            raise
        print(printable(f"Error: cannot use {error.filename2 or error.filename}: {error.strerror}."), file=sys.stderr)
        sys.exit(1 if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO) else 2)
