"""`python -m tests.pretend_gpu ARGUMENTS` is `python ARGUMENTS` on a pretend GPU."""

import os
import sys

from tests.pretend_gpu import shim
from tests.pretend_gpu.process import search_path

if reason := shim.obstacle():
    raise SystemExit(f"Cannot start: {reason}.")
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | {"PYTHONPATH": search_path()})
