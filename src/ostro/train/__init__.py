"""The loop, the step, the divergence guard, checkpointing and the callbacks."""
