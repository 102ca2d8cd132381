"""Launching, process groups, hardware and determinism."""
