"""Conversations on real data: parity with transformers, packing, new tokens, and a short tuning.

    python -m validation.chat parity GSM8K SHAREGPT...
    python -m validation.chat packing GSM8K
    python -m validation.chat growing TEXT MODEL...
    python -m validation.chat tuning FOLDER GSM8K SHAREGPT

GSM8K is JSON Lines of `question` and `answer`. SHAREGPT is a JSON array of `conversations`.
"""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ostro import api
from ostro.config.data import DataSection
from ostro.data.corpus import open_corpus
from ostro.data.packing import Packing
from ostro.data.tokenizer import load_tokenizer
from ostro.data.tokens import TokenStream

Record = dict[str, Any]
# With the text before and after each of the assistant's turns, for a mask where the template has no marks.
TEMPLATES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("<|im_start|>assistant\n", "<|im_end|>"),
    "HuggingFaceTB/SmolLM3-3B": None,
    "ibm-granite/granite-3.1-1b-a400m-instruct": ("<|start_of_role|>assistant<|end_of_role|>", "<|end_of_text|>"),
}
ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
TOKENS = ["<|user|>", "<|assistant|>", "<|end|>"]
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
QUIET = {"trackers": {"tensorboard": False, "report": False}, "runtime": {"threads": 1}}


def records_in(path: str) -> list[Record]:
    text = Path(path).read_text()
    return json.loads(text) if path.endswith(".json") else list(map(json.loads, text.splitlines()))


def messages_in(record: Record) -> list[Record]:
    """Without Ostro's reader. None of these templates writes `tool_calls`, so a call is the assistant's content."""
    if "question" in record:
        return [{"role": "user", "content": record["question"]}, {"role": "assistant", "content": record["answer"]}]
    return [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in record["conversations"]]


def stream_of(path: str, tokenizer: str) -> TokenStream:
    data = DataSection.model_validate({"train": path, "validation_fraction": 0})
    return open_corpus(data, load_tokenizer(tokenizer)).train[0].stream


def mask_between(reference: Any, text: str, header: str, end: str) -> list[int]:
    inside = np.zeros(len(text), np.bool_)
    stop = 0
    while (start := text.find(header, stop)) >= 0:
        stop = text.index(end, start + len(header)) + len(end)
        inside[start + len(header) : stop] = True
    offsets = reference(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return [int(inside[first:last].any()) for first, last in offsets]


def parity(*paths: str) -> None:
    from transformers import AutoTokenizer

    for name, edges in TEMPLATES.items():
        reference = AutoTokenizer.from_pretrained(name)
        for path in paths:
            stream = stream_of(path, name)
            records = records_in(path)
            tokens = 0
            masks = 0
            spans = pairwise([*stream.document_starts().tolist(), stream.size])
            for record, (start, stop) in zip(records, spans, strict=True):
                messages = messages_in(record)
                tools = json.loads(record.get("tools", "[]")) or None
                theirs: Any = reference.apply_chat_template(
                    messages, tools, return_dict=True, return_assistant_tokens_mask=not edges
                )
                text = str(reference.apply_chat_template(messages, tools, tokenize=False))
                mask = mask_between(reference, text, *edges) if edges else theirs["assistant_masks"]
                tokens += stream.read(start, stop - start).tolist() == theirs["input_ids"]
                masks += stream.mask(start, stop - start).tolist() == mask
            print(f"{name}, {Path(path).name}: of {len(records)}, {tokens} have the same tokens and {masks} the mask")


class Lengths:
    """A stream of conversations, as far as planning looks at one."""

    is_chat = True

    def __init__(self, lengths: np.ndarray) -> None:
        self.size = int(lengths.sum())
        self.starts = lengths.cumsum() - lengths

    def document_starts(self) -> np.ndarray:
        return self.starts


def packing(path: str) -> None:
    for name in TEMPLATES:
        plan = Packing(stream := stream_of(path, name), 1024)
        print(f"{name}: {plan.sequences} sequences, {plan.fill:.2%} full; {len(plan.too_long)} too long")
    draw = np.random.default_rng(0)
    kinds = {
        "these lengths": (draw.choice(np.diff(stream.document_starts()), 10**6), 1024),
        "log-normal lengths": (draw.lognormal(7, 1, 10**6).astype(np.int64) + 2, 32768),
    }
    for label, (lengths, seq_len) in kinds.items():
        began = time.process_time()
        plan = Packing(Lengths(lengths), seq_len)  # type: ignore[arg-type]
        print(f"A million of {label}, at {seq_len}: {time.process_time() - began:.2f} s, {plan.fill:.2%} full")


def growing(text: str, *models: str) -> None:
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            recipe = {"run_dir": folder, "model": {"from": model}, "tokenizer": {"add_tokens": TOKENS}}
            recipe |= {"data": {"train": text, "seq_len": 128}, "train": {"steps": 1, "batch_size": 1}}
            api.train(recipe | QUIET, nproc=1, stop_at=0)
            before, after = (api.evaluate(each, data=text, limit=4, window=512, nproc=1) for each in (model, folder))
        change = after["loss"] / before["loss"] - 1
        print(f"{model}: {before['loss']:.6f} -> {after['loss']:.6f} ({change:+.1e}) over {after['targets']} tokens")


def tuning(folder: str, *paths: str) -> None:
    """The last ten records of each file are held out. The same command resumes."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    root = Path(folder)
    asked = []
    data: Record = {"train": [], "validation": [], "seq_len": 192}
    root.mkdir(exist_ok=True)
    for path in paths:
        records = records_in(path)
        name = Path(path).stem
        for use, some in (("train", records[:-10]), ("validation", records[-10:])):
            (file := root / f"{name}-{use}.json").write_text(json.dumps(some))
            data[use].append({"path": str(file), "name": name, "weight": 1 if use == "train" else None})
        asked += [messages_in(record)[:1] for record in records[-3:]]
    recipe = {"run_dir": str(root / "run"), "model": {"from": "HuggingFaceTB/SmolLM2-135M"}, "data": data}
    recipe |= {"tokenizer": {"add_tokens": TOKENS, "chat_template": TEMPLATE}, "eval": {"sample_tokens": 0}}
    groups = [{"match": "embedding.tokens", "lr_factor": 5}]  # so that the new rows have time to move
    recipe |= {"train": {"steps": 36, "batch_size": 2}, "optim": {"lr": 3e-4, "warmup_steps": 4, "groups": groups}}
    result = api.train(recipe | QUIET, {"runtime.time_limit_minutes": 3}, nproc=1)
    if not result.finished:
        sys.exit(f"Stopped at step {result.step}. Run this again.")
    for source in data["validation"]:
        first, last = (api.evaluate(result.run_dir, data=source["path"], step=step, nproc=1) for step in (0, None))
        print(f"{source['name']}: {first['loss']:.3f} -> {last['loss']:.3f} over {last['targets']} targets", flush=True)
    (exported,) = api.export(result.run_dir, root / "export", verify=False)
    tokenizer: Any = AutoTokenizer.from_pretrained(exported.path)
    model: Any = AutoModelForCausalLM.from_pretrained(exported.path)
    for messages in asked:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**inputs, max_new_tokens=160, do_sample=False)[0, inputs["input_ids"].numel() :]
        print(f"{messages[0]['content']!r} -> {tokenizer.decode(answer)!r}", flush=True)


if __name__ == "__main__":
    {each.__name__: each for each in (parity, packing, growing, tuning)}[sys.argv[1]](*sys.argv[2:])
