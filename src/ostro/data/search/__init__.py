"""Finds texts in token files, however they were tokenized there."""
