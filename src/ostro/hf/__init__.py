"""Hugging Face import, export and verification."""
