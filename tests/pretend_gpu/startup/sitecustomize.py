"""Python imports this as it starts, if this folder is on PYTHONPATH."""

import os
import traceback

try:
    from tests.pretend_gpu.process import install

    install()
except Exception:  # which Python would pass over, and the program would then run on the CPU
    traceback.print_exc()
    os._exit(1)
