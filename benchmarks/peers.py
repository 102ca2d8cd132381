"""Other trainers at their best: fused attention and AdamW, no dropout, no cache, no logging and no time on data.

This runs in the peers' own environment, and imports nothing of Ostro's. Each function returns its steps' seconds.
"""

import tempfile
import time
from itertools import pairwise
from typing import Any

import torch

Shape = dict[str, Any]  # an architecture's keys, and batch_size, seq_len, threads and onednn


def _set_up(shape: Shape) -> None:
    torch.set_num_threads(shape["threads"])
    if shape["onednn"]:  # the faster fp32 products that Ostro chooses on this CPU
        torch.set_float32_matmul_precision("medium")


def _random_ids(shape: Shape, steps: int) -> torch.Tensor:
    return torch.randint(shape["vocab_size"], (steps * shape["batch_size"], shape["seq_len"]))


def transformers_config(shape: Shape) -> Any:
    from transformers import GPT2Config, LlamaConfig

    common = {
        "vocab_size": shape["vocab_size"],
        "hidden_size": shape["width"],
        "num_hidden_layers": shape["layers"],
        "num_attention_heads": shape["heads"],
        "max_position_embeddings": shape["context"],
        "tie_word_embeddings": True,
        "use_cache": False,
    }
    if shape["positions"] == "rope":
        return LlamaConfig(intermediate_size=shape["mlp_width"], num_key_value_heads=shape["kv_heads"], **common)
    return GPT2Config(activation_function="gelu_pytorch_tanh", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **common)


def transformers_trainer(shape: Shape, steps: int, compiled: bool) -> list[float]:
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    _set_up(shape)
    rows = [{"input_ids": ids, "labels": ids} for ids in _random_ids(shape, steps)]
    times = [time.perf_counter()]

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=shape["batch_size"],
            optim="adamw_torch_fused",
            weight_decay=0.1,
            torch_compile=compiled,
            use_cpu=True,
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        model = AutoModelForCausalLM.from_config(transformers_config(shape), attn_implementation="sdpa")
        Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()]).train()
    return [later - earlier for earlier, later in pairwise(times)]


def litgpt_pretrain(shape: Shape, steps: int, compiled: bool) -> list[float]:
    """litgpt's model and loss, in a step like that of `litgpt pretrain`. It has no learned positions, only rotary."""
    from lightning import Fabric
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    _set_up(shape)
    llama = {"norm_class_name": "RMSNorm", "mlp_class_name": "LLaMAMLP", "bias": False, "rotary_percentage": 1.0}
    config = Config(
        block_size=shape["seq_len"],
        vocab_size=shape["vocab_size"],
        padding_multiple=128,
        n_layer=shape["layers"],
        n_embd=shape["width"],
        n_head=shape["heads"],
        n_query_groups=shape["kv_heads"],
        intermediate_size=shape["mlp_width"],
        parallel_residual=False,
        **llama if shape["positions"] == "rope" else {},
    )
    batches = _random_ids(shape, steps)
    fabric = Fabric(accelerator="cpu", precision="32-true")
    model = GPT(config)
    model.transformer.wte.weight = model.lm_head.weight
    model = fabric.setup(torch.compile(model) if compiled else model)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True))
    times = [time.perf_counter()]
    for ids in batches.split(shape["batch_size"]):
        fabric.backward(chunked_cross_entropy(model(ids), ids.roll(-1, 1)))
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    return [later - earlier for earlier, later in pairwise(times)]
