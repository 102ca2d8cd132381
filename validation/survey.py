"""Trains a small model of every text-only causal type in the installed transformers, for two steps on 1 and 2 ranks.

A type either passes every check, or is refused before its first step. Anything else makes the exit status 1.
"""

import argparse
import logging
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers

from ostro import api
from ostro.errors import InputError
from ostro.model import cost
from ostro.model.weights import read_like, state_of
from ostro.runs.folder import RunFolder
from ostro.runtime.launch import launch
from ostro.runtime.world import World
from ostro.setup.models import open_model
from ostro.specs import spec_of
from ostro.specs.auto.classes import CAUSAL_TYPES, build_hf_model
from ostro.specs.auto.configs import OTHER_MODALITIES, text_model
from ostro.train.trainer import open_trainer
from validation.plain_loop import load, plain_steps
from validation.small_models import small_config

LOSS_TOLERANCE, NORM_TOLERANCE = 1e-5, 1e-3  # relative
SHARDED = {"parallel.shard": "full", "parallel.activation_checkpointing": "all"}
MAX_PARAMETERS = 10**7
PASSED = "trains"


def text_only_types() -> list[str]:
    configs = transformers.CONFIG_MAPPING
    return [kind for kind in CAUSAL_TYPES if not any(key in configs[kind].sub_configs for key in OTHER_MODALITIES)]


def recipe_for(kind: str, folder: Path) -> dict[str, Any]:
    """Of 3 micro-batches, so that the second rank also runs a dummy one."""
    text = folder / "text.txt"
    if not text.exists():
        text.write_text(Path(argparse.__file__).read_text()[:20_000])
    return {
        "run_dir": str(folder / kind / "run"),
        "tokenizer": {"train": {"vocab_size": 300}},
        "model": {"implementation": "transformers", "config": small_config(kind)},
        "data": {"train": str(text), "seq_len": 16, "validation_fraction": 0},
        "train": {"steps": 2, "batch_size": 6, "micro_batch_size": 2},
        "optim": {"lr": 3e-3, "warmup_steps": 0, "eps": 1e-3},  # a small one makes whole steps of rounding errors
        "eval": {"sample_tokens": 0},
        "guard": {"crosscheck_every": 0},
        "trackers": {"tensorboard": False, "report": False},
        "runtime": {"device": "cpu", "threads": 1},
    }


def on_one_rank(kind: str, folder: Path) -> str:
    run = RunFolder(folder / kind / "run")
    export = folder / kind / "export"
    try:
        if build_hf_model(text_model(small_config(kind))).num_parameters() > MAX_PARAMETERS:
            return "not tried: its small config is not small"
        api.train(recipe_for(kind, folder), nproc=1)
    except InputError as error:
        reason = str(error).partition(": ")[2] if str(error).startswith("Ostro cannot") else str(error)
        return f"WRONG: refused too late: {error}" if run.has_begun() else f"refused: {reason}"
    api.export(run.path, export, step=0, verify=False)
    reference = load(export)
    ours = run.recipe.model.architecture
    if cost.parameters(ours) != reference.num_parameters():
        return "WRONG: its count of parameters"
    saved, read = open_model(run.path, 0).weights, open_model(export, implementation="transformers").weights
    for name, like in state_of(spec_of(ours).skeleton()).items():
        if not torch.equal(read_like(saved, name, like), read_like(read, name, like)):
            return f"WRONG: {name}, as read from an export"
    if unlike := unlike_its_own_scheme(reference):
        return f"WRONG: the initial values of {unlike}"
    for line, (loss, norm) in zip(run.metrics, plain_steps(reference, run, run.recipe.optim.weight_decay), strict=True):
        gaps = abs((line["loss"] + line.get("aux_loss", 0)) / loss - 1), abs(line["grad_norm"] / norm - 1)
        if not (gaps[0] <= LOSS_TOLERANCE and gaps[1] <= NORM_TOLERANCE):
            return f"WRONG: step {line['step']} is off by {gaps[0]:.1e} in loss and {gaps[1]:.1e} in gradient norm"
    if ours.stock and ours.stock.findings and ours.stock.findings.masks_documents and mixes_documents(reference):
        return "WRONG: it is taken to mask documents"
    replayed = api.replay(run.path, 2, nproc=1)
    if not replayed.reproduced or replayed.first_non_finite:
        return f"WRONG: a replay {f'blames {replayed.first_non_finite}' if replayed.reproduced else 'has other bits'}"
    return PASSED


@torch.no_grad()
def mixes_documents(model: Any) -> bool:
    """With weights so large that any path from one document to the next shows in the logits."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn(parameter.shape, generator=generator)
    ids = torch.randint(3, 300, (2, 1, 16), generator=generator)
    ids[1, :, 7:] = ids[0, :, 7:]
    positions = torch.cat([torch.arange(7), torch.arange(9)])[None]
    one, other = (model.eval()(row, position_ids=positions, use_cache=False).logits[:, 7:] for row in ids)
    return bool((one - other).abs().max() > 1e-4 * one.abs().max())


def unlike_its_own_scheme(ours: Any) -> str | None:
    """A tensor that two of transformers' own draws agree on must be equal, and a large random one alike in size."""
    one, other = (transformers.AutoModelForCausalLM.from_config(ours.config).state_dict() for _ in range(2))
    for name, values in ours.state_dict().items():
        if torch.equal(one[name], other[name]):
            is_alike = torch.equal(values, one[name])
        else:
            is_alike = values.numel() < 256 or 0.75 < values.float().norm() / one[name].float().norm() < 1.33
        if not is_alike:
            return name
    return None


def on_two_ranks(world: World, folder: str, kinds: list[str]) -> dict[str, str]:
    """From its recipe alone, each run must come to the same bits."""
    outcomes = {}
    for kind in kinds:
        run = RunFolder(Path(folder, kind, "run"))
        try:
            with open_trainer(run.recipe.with_values(SHARDED), run.batches(), world) as trainer:
                trainer.begin(spec_of(run.recipe.model.architecture).initial_weights(run.recipe.seed))
                records = [trainer.step() for _ in run.metrics]
        except Exception as error:
            outcomes[kind] = f"WRONG: on 2 ranks, {type(error).__name__}: {error}"
            continue
        alone = [(line["fingerprint"], line["loss"]) for line in run.metrics]
        is_same = [(each.fingerprint, each.loss) for each in records] == alone
        outcomes[kind] = PASSED if is_same else "WRONG: other bits on 2 ranks"
    return outcomes


def survey(kinds: list[str], folder: Path) -> dict[str, str]:
    outcomes = {}
    for kind in kinds:
        try:
            outcomes[kind] = on_one_rank(kind, folder)
        except Exception as error:
            outcomes[kind] = f"WRONG: {type(error).__name__}: {error}"
    trained = [kind for kind in kinds if outcomes[kind] == PASSED]
    return outcomes | launch("validation.survey:on_two_ranks", {"folder": str(folder), "kinds": trained}, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="default: all")
    parser.add_argument("--part", type=int, nargs=2, default=(1, 1), metavar=("N", "OF"), help="only a share of them")
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    logging.getLogger("ostro").setLevel(logging.ERROR)
    kinds = (options.types or text_only_types())[options.part[0] - 1 :: options.part[1]]
    groups = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for kind, outcome in survey(kinds, Path(folder)).items():
            groups[outcome].append(kind)
    print(f"transformers {transformers.__version__}: {len(groups[PASSED])} of {len(kinds)} types train")
    for outcome, members in sorted(groups.items(), reverse=True):
        print(f"{outcome}\n    {' '.join(members)}")
    sys.exit(1 if any(outcome.startswith("WRONG") for outcome in groups) else 0)


if __name__ == "__main__":
    main()
