"""The loop, the step, the optimizer and the guard."""
