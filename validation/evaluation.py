"""GPT-2 small against its published figures, and against lm-eval's own transformers back end."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import run_function, run_ostro, show

MODEL = "openai-community/gpt2"
PUBLISHED = {
    ("lambada", "lambada_test.jsonl"): {"accuracy": 0.3256, "perplexity": 40.0554},
    ("wikitext", "wiki.test.pages.jsonl"): {"word_perplexity": 37.37, "bits_per_byte": 0.9769},
}


def local_task(folder: Path, name: str, data: Path, **settings: Any) -> Path:
    """An lm-eval task that reads a local file. JSON is YAML."""
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | source | settings))
    return folder / f"{name}.yaml"


def lambada_task(folder: Path, data: Path) -> Path:
    return local_task(
        folder,
        "local_lambada",
        data,
        output_type="loglikelihood",
        doc_to_text="{{text.rpartition(' ')[0]}}",
        doc_to_target="{{' ' + text.rpartition(' ')[2]}}",
        metric_list=[{"metric": "perplexity"}, {"metric": "acc"}],
    )


def reference(task_file: str, limit: int, batch_size: int) -> dict[str, Any]:
    """lm-eval on transformers. The time leaves out imports and loading the model."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(MODEL, device="cpu", dtype="float32", batch_size=batch_size)
    name = Path(task_file).stem
    manager = TaskManager(include_path=str(Path(task_file).parent), include_defaults=False)
    began = time.perf_counter()
    output = lm_eval.simple_evaluate(model, tasks=[name], task_manager=manager, limit=limit, bootstrap_iters=0)
    return {"seconds": time.perf_counter() - began} | output["results"][name]


def ours(data: str, limit: int) -> dict[str, Any]:
    """Timed as the reference is: one process on every core, with the model loaded."""
    from ostro import api
    from ostro.config.recipe import EvalTask
    from ostro.evals.tasks import prepare_task

    scorer = api.load(MODEL)
    began = time.perf_counter()
    result = prepare_task(EvalTask(task="lambada", data=data, limit=limit), scorer.window, scorer.window)(scorer)
    return {"seconds": time.perf_counter() - began} | result


def published(data: Path, _: Path) -> None:
    for (task, file), figures in PUBLISHED.items():
        result = run_ostro("eval", MODEL, "--task", task, "--data", data / file).result
        rows = [[key, result[key], figure, f"{result[key] / figure - 1:+.4%}"] for key, figure in figures.items()]
        show([task, "Ostro", "published", "difference"], *rows)


def speed(data: Path, scratch: Path) -> None:
    file = data / "lambada_test.jsonl"
    task = str(lambada_task(scratch, file))
    job = "validation.evaluation:reference"
    trials = {size: run_function(job, task, 64, size).result["seconds"] for size in (4, 8, 16, 32)}
    best = min(trials, key=lambda size: trials[size])
    theirs, mine = (
        run_function(job, task, 500, best).result,
        run_function("validation.evaluation:ours", str(file), 500).result,
    )
    show(["lm-eval's batch size", "seconds for 64 items"], *trials.items())
    show(
        ["LAMBADA, 500 items", "seconds", "accuracy", "perplexity", "speed, x"],
        [f"lm-eval, batches of {best}", theirs["seconds"], theirs["acc,none"], theirs["perplexity,none"], 1.0],
        ["Ostro", mine["seconds"], mine["accuracy"], mine["perplexity"], theirs["seconds"] / mine["seconds"]],
    )


def piqa(data: Path, scratch: Path) -> None:
    pairs = zip(
        (data / "piqa_valid.jsonl").read_bytes().splitlines(), (data / "piqa_valid_labels.lst").read_text().split()
    )
    labelled = scratch / "piqa.jsonl"
    labelled.write_text("".join(json.dumps(json.loads(line) | {"label": int(label)}) + "\n" for line, label in pairs))
    task = local_task(
        scratch,
        "local_piqa",
        labelled,
        output_type="multiple_choice",
        doc_to_text="Question: {{goal}}\nAnswer:",
        doc_to_target="label",
        doc_to_choice="{{[sol1, sol2]}}",
        metric_list=[{"metric": "acc"}, {"metric": "acc_norm"}],
    )
    theirs = run_function("validation.evaluation:reference", str(task), 200, 16).result
    mine = run_ostro("eval", MODEL, "--task", f"lm-eval:{task}", "--limit", 200).result
    show(
        ["PIQA, 200 items", "accuracy", "acc_norm"],
        ["lm-eval on transformers", theirs["acc,none"], theirs["acc_norm,none"]],
        ["lm-eval on Ostro", mine["accuracy"], mine["acc_norm"]],
    )


def main() -> None:
    parts = {part.__name__: part for part in (published, speed, piqa)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, help="a folder with the files that docs/performance.md lists")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](options.data.absolute(), Path(scratch))


if __name__ == "__main__":
    main()
