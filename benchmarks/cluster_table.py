"""From `plan`, for docs/scaling-out.md: Llama 3.1 8B on H100s at 100 Gb/s, 1,024 sequences of 8,192 tokens a step."""

from ostro import api

RECIPE = ["data.seq_len=8192", "train.batch_size=1024", "train.micro_batch_size=1", "train.steps=100000"]
RECIPE += ["parallel.activation_checkpointing=all"]


def rows() -> list[str]:
    lines = []
    for gpus in (8, 64, 256, 1024):
        plans = [
            api.plan("llama-3.1-8b", [*RECIPE, f"parallel.reduce={reduce}"], nproc=gpus, bandwidth=100)
            for reduce in ("exact", "ordered", "native")
        ]
        layout = f"`{plans[0].shard}`, {plans[0].replicas}"
        costs = [f"{plan.bytes_per_step['between_nodes'] / 1e9:.1f} GB, {plan.hours / 24:.1f} days" for plan in plans]
        lines.append(f"| {gpus:,} | {plans[0].accumulation} | {' | '.join([layout, *costs])} |")
    return lines


if __name__ == "__main__":
    print("\n".join(rows()))
