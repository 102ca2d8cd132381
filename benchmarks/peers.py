"""Other trainers at their best: a bare loop with fused attention and AdamW, a padded vocabulary and the loss inside the
compiled graph. They have no dropout, cache, logging, checkpoints, determinism or time on data.

This runs in the peers' own environment, and imports nothing of Ostro's.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Job = dict[str, Any]  # what `benchmarks.speed.peer` sends
Loss = Callable[[Tensor], Tensor]


def _transformers(job: Job, vocabulary: int) -> tuple[nn.Module, Loss]:
    from transformers import AutoConfig, AutoModelForCausalLM

    values = job["config"] | {"vocab_size": vocabulary, "use_cache": False}
    kernels = {"attn_implementation": "sdpa"}
    if job["model"]["experts"]:
        values["output_router_logits"] = True  # for the balancing loss
        kernels["experts_implementation"] = job["experts"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**values), dtype=torch.float32, **kernels)
    return model, lambda ids: model(input_ids=ids, labels=ids).loss


def _litgpt(job: Job, vocabulary: int) -> tuple[nn.Module, Loss]:
    """It has no learned positions, only rotary ones, and no balancing loss."""
    from litgpt import GPT, Config

    shape = job["model"]
    keys = {"n_layer": "layers", "n_embd": "width", "n_head": "heads", "n_query_groups": "kv_heads"}
    values = {theirs: shape[ours] for theirs, ours in keys.items()} | {"intermediate_size": shape["mlp_width"]}
    if shape["positions"] == "rope":
        values |= {"norm_class_name": "RMSNorm", "mlp_class_name": "LLaMAMLP", "bias": False, "rotary_percentage": 1.0}
    if shape["experts"]:
        values |= {"mlp_class_name": "LLaMAMoE", "intermediate_size": shape["expert_width"]}
        values |= {"n_expert": shape["experts"], "n_expert_per_token": shape["experts_per_token"]}
    model = GPT(Config(block_size=job["seq_len"], padded_vocab_size=vocabulary, parallel_residual=False, **values))
    if shape["tie_embeddings"]:
        model.transformer.wte.weight = model.lm_head.weight
    return model, lambda ids: F.cross_entropy(model(ids).flatten(0, 1), ids.roll(-1, 1).flatten())


def train(job: Job) -> list[float]:
    """Return each step's seconds. In bf16 the weights and moments stay in fp32, as Ostro's do."""
    device = job["device"]
    if job["onednn"]:  # the faster fp32 matmuls that Ostro chooses on this CPU
        torch.set_float32_matmul_precision("medium")
    vocabulary = job["model"]["vocab_size"]
    with torch.device(device):
        model, loss_of = {"transformers": _transformers, "litgpt": _litgpt}[job["peer"]](
            job, -(-vocabulary // 128) * 128
        )
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, weight_decay=0.1, fused=True)

    def forward(ids: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=job["precision"] == "bf16"):
            return loss_of(ids)

    run = torch.compile(forward) if job["compiled"] else forward
    seconds = []
    for batch in torch.randint(vocabulary, (job["steps"], job["batch_size"], job["seq_len"]), device=device):
        began = time.perf_counter()
        for ids in batch.split(job["micro_batch_size"]):
            run(ids).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        float(norm + next(model.parameters()).detach().view(-1)[0])  # waits for a GPU
        seconds.append(time.perf_counter() - began)
    return seconds
