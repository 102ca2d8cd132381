"""Processes, sharding and ordered sums, applied to a model from outside."""
