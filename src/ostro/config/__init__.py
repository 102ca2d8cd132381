"""The schema of a recipe and its loader. Imports no torch, so that mistakes are told at once."""
