"""Speed and memory of `ostro trace`, as the corpus and the run grow.

The token cache is written directly: a sample's GPT-2 tokens again and again, with its last documents only once.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import run_function, run_ostro, show
from ostro import api
from ostro.config.data import Source
from ostro.config.yaml_text import dump_yaml
from ostro.data.cache import CacheEntry
from ostro.data.sources import locate
from ostro.data.tokenizer import DEFAULT, load_tokenizer
from ostro.data.tokens import write_checksums
from ostro.runs.folder import RunFolder

SHARD = 2**26  # tokens
RARE = 200  # documents
STEPS = 10**6


def write_cache(stand_in: Path, texts: list[str], shards: int) -> int:
    """Returns the count of tokens."""
    tokenizer = load_tokenizer(DEFAULT)
    source = Source(path=str(stand_in))
    stand_in.write_text(f"stands for {shards} shards")
    entry = CacheEntry(locate(source)[0], source, tokenizer, 0.0)
    entry.folder.mkdir(parents=True, exist_ok=True)
    documents = [np.array([*ids, tokenizer.eos_id], entry.dtype) for ids in tokenizer.encode_batch(texts)]
    usual = documents[:-RARE] * (SHARD // sum(map(len, documents[:-RARE])))
    for number in range(shards):
        own = usual + documents[-RARE:] if number == shards - 1 else usual
        edges = np.cumsum([0, *map(len, own)])
        path = entry.shard_path(number, "train")
        with path.open("wb") as file:
            file.writelines(each.tobytes() for each in own)
            file.seek(entry.table_offset(int(edges[-1])))
            file.write(edges[:-1].tobytes() + (np.arange(len(own)) + 1 + number * len(usual)).tobytes())
        write_checksums(path, entry.checksums_path(number, "train"), entry.checksum_seed(number, "train"))
        entry.index.shards.append({"train": [int(edges[-1]), len(own)]})
    entry.index.complete = True
    entry.save()
    return sum(shard["train"][0] for shard in entry.index.shards)


def begin_run(folder: Path, texts: list[str], shards: int) -> tuple[RunFolder, int]:
    tokens = write_cache(folder / f"{shards}.txt", texts, shards)
    recipe = {
        "run_dir": str(folder / f"run-{shards}"),
        "model": {"layers": 1, "width": 8, "heads": 1},
        "data": {"train": str(folder / f"{shards}.txt"), "seq_len": 256, "validation_fraction": 0},
        "train": {"steps": STEPS, "batch_size": 4},
        "trackers": {"tensorboard": False, "report": False},
    }
    (folder / "recipe.yaml").write_text(dump_yaml(recipe))
    return RunFolder(run_ostro("train", folder / "recipe.yaml", "--stop-at", 1, "--nproc", 1).result["run_dir"]), tokens


def pretend_steps(run: RunFolder, last: int) -> None:
    """Its first step's record, once for each step."""
    line = run.metrics.tail(1)[0]
    for first in range(line["step"] + 1, last + 1, 10_000):
        run.metrics.append(*(line | {"step": step} for step in range(first, min(first + 10_000, last + 1))))


def timed_trace(run: str, text: str | None, file: str | None) -> tuple[float, int, int]:
    """Seconds of the whole call, its matches, and the peak MB. `ru_maxrss` would count the parent process's too."""
    trace = api.trace
    began = time.perf_counter()
    result = trace(run, text, file=file)
    seconds = time.perf_counter() - began
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2]
    return seconds, sum(item.matches for item in result.items), int(peak.split()[0]) // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path, help="JSON Lines with a `text` field")
    parser.add_argument("--shards", type=int, default=12, help="of 2^26 tokens, in the larger corpus")
    options = parser.parse_args()
    texts = [json.loads(line)["text"] for line in options.sample.read_bytes().splitlines()]
    lines = [line for text in texts[-RARE:] for line in text.replace(". ", ".\n").split("\n") if len(line) >= 40]
    with tempfile.TemporaryDirectory() as name:
        os.environ["OSTRO_CACHE"] = name
        folder = Path(name)
        rows = []
        (folder / "items.txt").write_text("\n".join(lines))

        def measure(run: RunFolder, tokens: int, label: str, text: str | None, file: str | None = None) -> None:
            os.sync()
            tries = [run_function("benchmarks.trace:timed_trace", str(run.path), text, file) for _ in range(2)]
            seconds, matches, peak = min(each.result for each in tries)
            figures = [matches, seconds, round(tokens / seconds / 1e6), peak]
            rows.append([label, tokens, run.last_step(), *figures])

        small, large = (begin_run(folder, texts, shards) for shards in (2, options.shards))
        for run, tokens in (small, large):
            pretend_steps(run, 1000)
            measure(run, tokens, "a sentence", lines[0])
        measure(*small, f"{len(lines):,} sentences", None, str(folder / "items.txt"))
        measure(*small, "'of the'", "of the")
        pretend_steps(large[0], STEPS)
        measure(*large, "a sentence", lines[0])
        measure(*large, "a document", texts[-1])
        measure(*large, "common words", "to be or not to be")
        show(["text", "tokens", "steps", "matches", "seconds", "million tokens/s", "peak MB"], *rows)


if __name__ == "__main__":
    main()
