"""Tests a machine, or a recipe on it: the same bits in every run, and ranks that agree and keep pace."""
