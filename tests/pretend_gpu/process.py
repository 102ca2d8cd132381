"""A pretend GPU, for a CPU-only torch: tensors say `cuda:0`, hold host memory and keep to CUDA's rules on devices.

It shows where devices are mixed, how often the host waits and how many operators it launches. It has no streams, no
NCCL and no speed, and its numbers come from the CPU's kernels. Importing this module does not import torch.
"""

import os
import sys
from pathlib import Path

from tests.pretend_gpu import shim

_STARTUP = Path(__file__).with_name("startup")
TRITON = Path(__file__).parents[2] / ".triton"  # outside the environment, where torch would find it in every test


def install() -> None:
    """Give this process a pretend GPU for good, and every Python that it starts. Call it before importing torch."""
    if installed():
        return
    shim.load()
    from tests.pretend_gpu import cuda_api, eager, sharding, tensor

    tensor.install()
    cuda_api.install()
    eager.install()
    sharding.install()
    _install_driver()
    if str(_STARTUP) not in sys.path:
        sys.path.insert(0, str(_STARTUP))  # which Ostro's launcher passes on to its ranks
        os.environ["PYTHONPATH"] = search_path()


def install_compiler(cache: Path) -> None:
    """In place of `install`: this process builds CUDA code, into an empty cache, and runs none."""
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
    sys.path.append(str(TRITON))
    shim.load()
    from tests.pretend_gpu import codegen

    codegen.install()
    _install_driver()


def _install_driver() -> None:
    """Ostro looks for a driver before it asks torch, and this file is there on any Linux."""
    from ostro.runtime import machine

    machine._GPU_DRIVERS = ("/dev/null",)  # type: ignore[assignment]


def installed() -> bool:
    return "tests.pretend_gpu.tensor" in sys.modules


def search_path() -> str:
    """The PYTHONPATH under which a Python starts with a pretend GPU."""
    return os.pathsep.join(filter(None, [str(_STARTUP), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
