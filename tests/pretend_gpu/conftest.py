import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import pytest

from tests.pretend_gpu.process import TRITON, install, install_compiler
from tests.pretend_gpu.shim import build, obstacle


@pytest.fixture(scope="session")
def shim():
    if reason := obstacle():
        pytest.skip(reason)
    build()


@pytest.fixture(scope="session")
def on_gpu(shim):
    """`on_gpu(function, *arguments)` calls a module's function in the one process that has the pretend GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), install) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def in_compiler(shim, tmp_path_factory):
    """The same in a process where `torch.compile` builds code for an H100."""
    if not (TRITON / "triton").exists() and not find_spec("triton"):
        pytest.skip("needs triton, which `make test-slow` installs into .triton")
    cache = tmp_path_factory.mktemp("kernels")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), install_compiler, (cache,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()
