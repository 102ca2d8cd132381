"""DDP, FSDP, model parallelism and the gradient reducers, applied to a model from outside."""
