"""The operations that take a step's time, each with a plain reference and its faster back ends. Start at `plan`."""
