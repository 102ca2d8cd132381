"""Makes `torch.cuda` describe one H100."""

from types import SimpleNamespace

import torch

PROPERTIES = SimpleNamespace(
    name="Pretend H100",
    uuid="00000000-0000-0000-0000-000000000000",
    major=9,
    minor=0,
    total_memory=80 * 2**30,
    multi_processor_count=132,
    regs_per_multiprocessor=2**16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    L2_cache_size=50 * 2**20,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
    gcnArchName="",
)
ANSWERS = {
    "_lazy_init": None,
    "_exchange_device": 0,
    "_maybe_exchange_device": 0,
    "set_device": None,
    "empty_cache": None,
    "current_device": 0,
    "device_count": 1,
    "is_available": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "get_device_properties": PROPERTIES,
    "get_device_name": PROPERTIES.name,
    "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
}


def install() -> None:
    for name, answer in ANSWERS.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
