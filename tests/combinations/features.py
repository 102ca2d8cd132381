"""Ostro's features as choices, of which a run makes one of each kind, and the choices that cannot go together.

A new feature joins every other with one line here. The first choice of each kind is the plain one.
"""

from pathlib import Path

from tests.chats import TEMPLATE, TOKENS, conversations, write_chats, write_records
from tests.support import documents
from validation.small_models import small_config

EXAMPLES = Path(__file__).parents[2] / "examples"
SHAPE = {"model.width": 32, "model.context": 64, "model.init_std": 0.1}
EXPERTS = {"model.experts": 4, "model.experts_per_token": 2, "model.expert_width": 16}
# One update at a thousand times the rate, which the guard must undo. By then even a fork has a history to judge by.
SPIKE = {"train.steps": 13, "optim.lr": 2.0, "optim.warmup_steps": 0}
SPIKE |= {"optim.schedule": [[9, 1e-3], [10, 1], [11, 1e-3]]}
SPIKE |= {"guard": {"patience": 1, "lookback": 1, "anchor_every": 4, "sigmas": 3, "loss_margin": 0.5}}
REWARD = """from ostro import extend
@extend.reward("checksum")
def checksum(completion, record):
    return sum(completion.encode()) % 7
"""


def family(preset, **changes):
    return SHAPE | {"model.preset": preset} | {f"model.{key}": value for key, value in changes.items()}


def example(name, overrides):
    return {"plugins": [str(EXAMPLES / f"{name}.py")]} | overrides


def stock(kind):
    return lambda _: {"model": {"implementation": "transformers", "config": small_config(kind)}}


def text_and_chat(trial):
    chats = write_chats(trial.folder / "chats.jsonl", [each for each in conversations(80) if len(each) == 2])
    sources = [{"path": str(path), "weight": 1} for path in (trial.recipe["data"]["train"], chats)]
    return {"tokenizer.add_tokens": TOKENS, "tokenizer.chat_template": TEMPLATE, "data.train": sources}


def records(trial):
    """Pairs that are prompts too, as text or as messages, in a file that the exclusions name."""

    def turn(role, text):
        return [{"role": role, "content": text}] if trial.has("chat") else text

    sides = {"chosen": turn("assistant", " snow"), "rejected": turn("assistant", " two boats")}
    prompts = dict.fromkeys(text.partition(".")[0] for text in documents(200))
    rows = [{"prompt": turn("user", text)} | (sides if trial.has("dpo") else {}) for text in prompts]
    parts = {"train": rows[3:], "validation": rows[:3]}
    return {f"data.{key}": str(write_records(trial.folder / f"{key}.jsonl", part)) for key, part in parts.items()}


def dpo(trial):
    return records(trial) | {"train.objective": "dpo"}


def grpo(trial):
    (reward := trial.folder / "reward.py").write_text(REWARD)
    objective = {"name": "grpo", "reward": "checksum", "samples": 3, "max_tokens": 4, "beta": 0.1}
    return records(trial) | {"train.objective": objective, "plugins": [str(reward)]}


# A choice is overrides of the tiny recipe, or a function of the `Trial` that gives them.
FEATURES = {
    "model": {
        "llama": family("llama-2-7b", heads=4, kv_heads=2),
        "gpt2": family("gpt2-small", dropout=0.1),
        "pythia": family("pythia-70m"),
        "gemma3": family("gemma-3-1b", kv_heads=2, head_size=8, window=6, window_layers=[0]),
        "olmo2": family("olmo-2-1b", kv_heads=2),
        "granite": family("granite-3.1-2b", kv_heads=2, logit_divisor=2),
        "transformers' phi3": stock("phi3"),
        "transformers' deepseek": stock("deepseek_v3"),
    },
    "experts": {
        "dense": {},
        "balance loss": EXPERTS | {"model.router_z_loss": 0.01},
        "balance bias": EXPERTS | {"model.balance": "bias", "model.shared_expert_width": 8},
    },
    "plug-in": {
        "no plug-in": {},
        "own attention": example("gated_attention", {"model.attention": "gated"}),
        "own block": example("auxiliary_loss", {"model.block": "quiet"}),
        "own loss": example("label_smoothing", {"train.loss": "smoothed"}),
        "carry": example("value_residual", {"model.attention": "value_residual"}),
        "wide stream": example(
            "hyper_connections", {"model.embedding": "copies", "model.block": "hyper", "model.head": "sum"}
        ),
    },
    "optimizer": {
        "adamw": {},
        "muon": {"optim.name": "muon"},
        "own optimizer": example("lion", {"optim.name": "lion"}),
    },
    "precision": {
        "fp32": {"train.precision": "fp32"},
        "bf16": {"train.precision": "bf16"},
        "fp16": {"train.precision": "fp16", "train.loss_scale": 256},
        "fp8": {"train.precision": "fp8"},
    },
    "kernels": {
        "plain kernels": {},
        "reference kernels": {"runtime.kernels": "reference"},
        "compiled kernels": {"runtime.compile": True},
    },
    "arithmetic": {"native arithmetic": {}, "portable": {"runtime.arithmetic": "portable"}},
    "reducer": {f"{name} sum": {"parallel.reduce": name} for name in ("exact", "ordered", "native")},
    "layout": {
        "ddp": {"parallel.shard": "none"},
        "zero": {"parallel.shard": "optimizer", "parallel.activation_checkpointing": 1},
        "fsdp": {"parallel.shard": "full", "parallel.offload": True, "parallel.activation_checkpointing": "all"},
        "hybrid": {"parallel.shard": "full", "parallel.replicas": 2},
        "tensor": {"parallel.tensor": 2},
        "pipeline": {"parallel.pipeline": 2},
        "expert": {"parallel.expert": 2},
        "context": {"parallel.context": 2, "parallel.shard": "full"},
    },
    "data": {
        "text": {},
        "document masks": {"data.mask_documents": True},
        "packed": {"data.pack": "documents"},
        "chat": text_and_chat,
        "exclusions": {"data.exclude": [{"file": "train.jsonl", "record": list(range(1, 30, 3))}]},
    },
    "objective": {
        "next token": {},
        "own objective": example("multi_token", {"train.objective": "multi_token"}),
        "distill": {"train.objective": "distill"},  # the trial trains its teacher
        "dpo": dpo,
        "grpo": grpo,
    },
    "sharing": {"own steps": {}, "shared steps": {"optim.schedule": "wsd"}},
    "averaging": {"last weights": {}, "ema": {"train.ema_decay": 0.8}},
    "parametrisation": {"standard": {}, "mup": {"model.base_width": 16}},
    "guard": {"calm": {}, "skip": {"guard.skip_steps": [4]}, "rollback": SPIKE},
    # These start from a parent, which has the run's other settings.
    "start": {"fresh": {}, "fork": {}, "fork with new tokens": {}, "from weights": {}},
}

COSTLY = {"compiled kernels"}  # in as few runs as will do

# What is refused before launch, and words of the reason. No run of the promise makes all the choices of a line.
REFUSED = {
    ("portable", "bf16"): "fp32",
    ("portable", "fp16"): "fp32",
    ("portable", "fp8"): "fp32",
    ("portable", "compiled kernels"): "compile",
    ("portable", "native sum"): "native",
    ("portable", "hybrid", "ordered sum"): "exact",
    ("portable", "tensor", "balance loss"): "experts",
    ("portable", "tensor", "balance bias"): "experts",
    ("portable", "tensor", "olmo2"): "norm over all heads",
    ("portable", "tensor", "own attention"): "attention gated",
    ("portable", "tensor", "own block"): "block quiet",
    ("portable", "context"): "parallel.context",
    ("mup", "own optimizer"): "model.base_width",
    ("own optimizer", "fork with new tokens"): "cannot grow",
    ("expert", "dense"): "experts",
    ("tensor", "own loss"): "parallel.tensor",
    ("tensor", "carry"): "parallel.tensor",
    ("tensor", "wide stream"): "parallel.tensor",
}
NOT_FOR_TRANSFORMERS = {
    "balance loss": "model.experts",
    "balance bias": "model.experts",
    "own attention": "model.attention",
    "own block": "model.block",
    "carry": "model.attention",
    "wide stream": "model.block",
    "mup": "model.base_width",
    "portable": "portable",
    "tensor": "parallel.tensor",
    "pipeline": "parallel.pipeline",
    "expert": "parallel.expert",
    "context": "parallel.context",
}
REFUSED |= {
    (model, choice): words
    for model in FEATURES["model"]
    if model.startswith("transformers")
    for choice, words in NOT_FOR_TRANSFORMERS.items()
}
NOT_WITH_OBJECTIVES = {"tensor": "tensor", "context": "context", "portable": "portable", "own loss": "`loss`"}
NOT_WITH_RECORDS = {"pipeline": "parallel.pipeline", "document masks": "data.mask_documents"}
NOT_WITH_RECORDS["fork with new tokens"] = "another vocabulary"  # than its parent's reference
REFUSED |= {
    (name, other): words for name in [*FEATURES["objective"]][1:] for other, words in NOT_WITH_OBJECTIVES.items()
}
REFUSED |= {(name, other): words for name in ("dpo", "grpo") for other, words in NOT_WITH_RECORDS.items()}
REFUSED["grpo", "expert"] = "parallel.expert"
