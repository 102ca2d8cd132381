"""Speed and memory of `ostro prepare` against the tokenizers library and `datasets.map`, and the loader's
speed over a cache of 10^11 tokens."""

import argparse
import json
import os
import tempfile
import time
import zlib
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks.common import run_function, run_ostro, show
from ostro.config.loader import load_recipe
from ostro.config.timeline import Timeline, Totals
from ostro.data.batches import TrainingBatches
from ostro.data.build import SHARD_CHARACTERS
from ostro.data.cache import CacheEntry
from ostro.data.corpus import open_corpus
from ostro.data.sources import locate
from ostro.data.tokenizer import DEFAULT, load_tokenizer
from ostro.data.tokens import BLOCK
from ostro.runtime.machine import cores


def write_corpus(sample: Path, path: Path, megabytes: int) -> None:
    """The sample's documents, numbered and repeated."""
    texts = [json.loads(line)["text"] for line in sample.read_bytes().splitlines()]
    size = 0
    with path.open("w") as file:
        for number, text in enumerate(cycle(texts)):
            if (size := size + len(text.encode())) > megabytes * 10**6:
                return
            file.write(json.dumps({"text": f"{number} {text}"}) + "\n")


def library_alone(path: str) -> float:
    """Only the library's fastest call is timed: no reading, no lists of ids, no writing."""
    texts = [json.loads(line)["text"] for line in Path(path).read_bytes().splitlines()]
    backend = load_tokenizer(DEFAULT).backend
    began = time.perf_counter()
    for start in range(0, len(texts), 2000):
        backend.encode_batch_fast(texts[start : start + 2000], add_special_tokens=False)
    return time.perf_counter() - began


def datasets_map(path: str, processes: int) -> float:
    import datasets

    tokenizer = load_tokenizer(DEFAULT)
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as cache:
        table = datasets.load_dataset("json", data_files=path, split="train", cache_dir=cache)
        table.map(
            lambda rows: {"ids": tokenizer.encode_batch(rows["text"])},
            batched=True,
            remove_columns=["text"],
            num_proc=processes if processes > 1 else None,
        )
        return time.perf_counter() - began


def sparse_cache(folder: str, seq_len: int, mask_documents: bool = False) -> tuple[float, float]:
    """Seconds from nothing to the batch of a late step, and then tokens/s. The shards are checksummed holes."""
    stand_in = Path(folder, "huge.txt")
    stand_in.write_text("stands for a corpus of 10^11 tokens")
    data = {"train": str(stand_in), "seq_len": seq_len, "validation_fraction": 0, "mask_documents": mask_documents}
    recipe = load_recipe({"data": data, "train": {"batch_size": 512}})
    tokenizer = load_tokenizer(DEFAULT)
    entry = CacheEntry(locate(recipe.data.train[0])[0], recipe.data.train[0], tokenizer, 0.0)
    entry.folder.mkdir(parents=True, exist_ok=True)
    tokens = SHARD_CHARACTERS // 4
    table = np.array([0, 1], "<i8").tobytes()
    entry.index.shards = [{"train": [tokens, 1]}] * -(-(10**11) // tokens)
    entry.index.complete = True
    for number in range(len(entry.index.shards)):
        with entry.shard_path(number, "train").open("wb") as file:
            file.seek(entry.table_offset(tokens))
            file.write(table)
        seed = entry.checksum_seed(number, "train")
        checksums = np.full(entry.table_offset(tokens) // BLOCK + 1, zlib.crc32(bytes(BLOCK), seed), "<u4")
        checksums[-1] = zlib.crc32(table, seed)
        checksums.tofile(entry.checksums_path(number, "train"))
    entry.save()

    began = time.perf_counter()
    timeline = Timeline(recipe.train, Totals(sequences=1), Totals())
    batches = TrainingBatches(open_corpus(recipe.data, tokenizer), recipe.data, timeline, 0)
    batches.read(batches.sequences(123_456_789))
    first = time.perf_counter() - began
    began = time.perf_counter()
    read = sum(batches.read(batches.sequences(step)).inputs.size for step in range(1, 41))
    return first, read / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sample", type=Path, nargs="?", help="JSON Lines with a `text` field; none for the loader alone"
    )
    parser.add_argument("--large", type=int, default=1000, help="megabytes for the memory comparison")
    options = parser.parse_args()
    os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OSTRO_CACHE"] = folder
        loads = [
            [length, str(masked), *run_function("benchmarks.data:sparse_cache", folder, length, masked).result]
            for length, masked in ((1024, False), (1024, True), (4096, False))
        ]
        show(["sequence length", "mask_documents", "first batch, s", "tokens/s"], *loads)
        if options.sample is None:
            return

        small, large, recipe = Path(folder, "small.jsonl"), Path(folder, "large.jsonl"), Path(folder, "recipe.yaml")
        recipe.write_text(f"tokenizer: {DEFAULT}")
        write_corpus(options.sample, small, 100)
        ours = run_ostro("prepare", recipe, f"data.train={small}")
        peers = {"tokenizers alone": run_function("benchmarks.data:library_alone", str(small)).result}
        for processes in sorted({1, cores()}):
            outcome = run_function("benchmarks.data:datasets_map", str(small), processes)
            peers[f"datasets.map, {processes} process(es)"] = outcome.result
        rows = [[name, seconds, seconds / ours.seconds] for name, seconds in peers.items()]
        show(["100 MB", "seconds", "Ostro's speed, x"], ["ostro prepare, the whole command", ours.seconds, 1.0], *rows)

        write_corpus(options.sample, large, options.large)
        big = run_ostro("prepare", recipe, f"data.train={large}")
        sizes = ((100, ours), (options.large, big))
        show(["MB of text", "seconds", "peak MB"], *([size, each.seconds, round(each.peak_mb)] for size, each in sizes))


if __name__ == "__main__":
    main()
