"""`api.sample` against transformers' batched `generate`: 32 prompts of unlike lengths, in fp32, in turns."""

import argparse
import time
from statistics import median

import torch
import transformers

from benchmarks.common import show
from ostro import api

TEXT = "The keeper of the lighthouse wrote down the wind every hour, and after thirty years the ledgers filled a room."


def compare(name: str, tokens: int, rounds: int) -> list[object]:
    prompts = [f"{number}. " + " ".join(TEXT.split()[: 4 + number % 17]) for number in range(32)]
    ours, theirs = api.load(name), transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    given = tokenizer(prompts, return_tensors="pt", padding=True)
    settings = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "pad_token_id": tokenizer.pad_token_id}
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        samples = [each for (each,) in api.sample(ours, prompts, samples=1, max_tokens=tokens)]
        middle = time.perf_counter()
        theirs.generate(**given, max_new_tokens=tokens, **settings)
        times.append((middle - start, time.perf_counter() - middle))
    gap = 0.0
    for prompt, sample in zip(prompts, samples):
        with torch.no_grad():
            logits = theirs(torch.tensor([tokenizer.encode(prompt) + sample.tokens])).logits[
                0, -len(sample.tokens) - 1 : -1
            ]
        expected = logits.log_softmax(1)[range(len(logits)), sample.tokens]
        gap = max(gap, float((expected - torch.tensor(sample.logprobs)).abs().max()))
    drawn = sum(len(each.tokens) for each in samples)
    return [name, drawn, *map(median, zip(*times)), median(other / own for own, other in times), f"{gap:.1e}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    header = ["", "tokens", "Ostro, s", "transformers, s", "Ostro's speed, x", "largest gap in log-probability"]
    show(header, *(compare(name, options.tokens, options.rounds) for name in options.models))
