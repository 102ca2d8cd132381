"""Checks of results that take too long for a test. Run one as `python -m validation.NAME`."""
