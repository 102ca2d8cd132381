"""One module, or one small package, for each command: its function, its result, and that in words."""
