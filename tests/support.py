"""Helpers that need no torch. Tests of behaviour reach Ostro through `ostro.api`, this module and `tests.ranks`."""

import json
import random
import socket
import subprocess
import sys
import time

from ostro.runs.folder import RunFolder as RunFolder

LLAMA = {"model.preset": "llama-2-7b", "model.kv_heads": 1, "model.context": 32}


def documents(count, seed=0):
    """Sentences of a small grammar, which a tiny model learns in a few steps."""
    draw = random.Random(seed)
    parts = (
        ["the cat", "a heron", "my aunt", "the café"],
        ["sees", "paints", "forgets"],
        ["rivers", "two boats", "snow"],
    )
    return [" ".join(" ".join(map(draw.choice, parts)) + "." for _ in range(draw.randint(1, 6))) for _ in range(count)]


def unseen_documents(count, seed):
    """Such as are not among the corpus's, and so keep nothing out of its training."""
    trained = set(documents(300))
    return [text for text in documents(3 * count, seed) if text not in trained][:count]


def write_jsonl(path, texts, field="text"):
    path.write_text("".join(json.dumps({field: text}) + "\n" for text in texts))
    return path


def write_corpus(folder):
    write_jsonl(folder / "validation.jsonl", unseen_documents(13, seed=1))
    return write_jsonl(folder / "train.jsonl", documents(300))


def tiny_recipe(corpus, tokenizer_folder):
    """A recipe that takes milliseconds a step. Its 5 micro-batches suit no number of ranks but one."""
    return {
        "tokenizer": str(tokenizer_folder),
        "model": {"layers": 2, "width": 16, "heads": 2},
        "data": {"train": str(corpus), "validation": str(corpus.with_name("validation.jsonl")), "seq_len": 16},
        "train": {"steps": 6, "batch_size": 10, "micro_batch_size": 2},
        "optim": {"lr": 3e-3, "warmup_steps": 2},
        "eval": {"sample_tokens": 4, "max_tokens": 512},
        "trackers": {"tensorboard": False, "report": False},
        "runtime": {"device": "cpu", "threads": 1},
    }


def bits(run):
    """All that must repeat, step by step."""
    lines = [{key: value for key, value in line.items() if key != "tokens_per_second"} for line in run.metrics]
    assert lines
    return lines


def events(run, kind):
    return [event for event in run.events if event["event"] == kind]


def saved_steps(run):
    return [checkpoint.step for checkpoint in run.checkpoints.all()]


def targets_of(batches, steps):
    """Each target of these steps, as its file and its place there."""
    return [
        (part.origin, part.tokens.path.name, place)
        for step in steps
        for window in batches.sequences(step)
        for part, span in batches.stream_of(window).stretches(window.start + 1, window.targets)
        for place in span
    ]


def flip_a_byte(path, place=-3):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def start_ostro(*arguments, **options):
    command = [sys.executable, "-m", "ostro", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, patience=120):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
