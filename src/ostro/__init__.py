"""Ostro pretrains language models. Its public functions are in `ostro.api`."""

__version__ = "0.3.0"
