"""transformers' OLMoE at its best, in a bare loop: fused attention and AdamW, no cache, no logging, no time on data.

This imports nothing of Ostro's.
"""

import time
from typing import Any

import torch


def train(config: dict[str, Any], shape: dict[str, Any], experts: str, compiled: bool) -> list[float]:
    """Each step's seconds. `experts` is one of transformers' implementations."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.set_num_threads(shape["threads"])
    if shape["onednn"]:  # the faster fp32 matmuls that Ostro chooses on this CPU
        torch.set_float32_matmul_precision("medium")
    settings = AutoConfig.for_model(**config, use_cache=False, output_router_logits=True)  # for the balancing loss
    model = AutoModelForCausalLM.from_config(settings, attn_implementation="sdpa", experts_implementation=experts)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.1, fused=True)
    forward = torch.compile(model) if compiled else model
    seconds = []
    for ids in torch.randint(config["vocab_size"], (shape["steps"], shape["batch_size"], shape["seq_len"])):
        began = time.perf_counter()
        forward(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    return seconds
