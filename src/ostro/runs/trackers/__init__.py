"""Trackers follow a run's journals, which are the record."""
