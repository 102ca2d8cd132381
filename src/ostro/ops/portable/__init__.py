"""Arithmetic whose bits are the same on any device, thread count and version of torch. See docs/portable.md.

It uses only operations whose result IEEE 754 fixes, and makes every sum exact, so that no kernel's order matters.
Everything that decides a bit here is frozen under VERSION, and pinned by tests/ops/portable.
"""

VERSION = 1
