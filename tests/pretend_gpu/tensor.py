"""Tensors that say `cuda:0` and hold a CPU tensor, and the dispatch that computes on them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
GENERATOR = torch.Generator()  # the device's own, so that seeding the host's in its place shows
COPIES = {aten.copy_.default, aten._to_copy.default, aten._foreach_copy_.default}
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}


class GpuTensor(Tensor):
    held: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, held: Tensor) -> "GpuTensor":
        place = held.shape, held.stride(), held.storage_offset()
        tensor = Tensor._make_wrapper_subclass(cls, *place, dtype=held.dtype, device=GPU)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _compute(operator, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GpuTensor({self.held})"

    def __format__(self, spec: str) -> str:
        return format(self.cpu(), spec)

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def data_ptr(self) -> int:
        return self.held.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.held.untyped_storage()  # FSDP frees a parameter by resizing this

    # With these two, `Module.to` swaps a parameter whole. Assigning to its `data` would lose `held`.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "GpuTensor":
        return GpuTensor(inner["held"])


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def _mapped(change: Any, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_mapped(change, each) for each in value)
    return change(value) if isinstance(value, Tensor) else value


def _held(tensor: Tensor) -> Tensor:
    return tensor.held if isinstance(tensor, GpuTensor) else tensor


def _written(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if not operator._schema.is_mutable:
        return []
    arguments = operator._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args)) | kwargs
    return list(tensors_in([given.get(argument.name) for argument in arguments if argument.is_write]))


def _check_devices(operator: OpOverload, args: Any, tensors: list[Tensor], written: list[Tensor]) -> None:
    """As on CUDA, the host may supply a scalar to read, the indices into a GPU's tensor, or one side of a copy."""
    if operator in COPIES:
        return
    if operator in INDEXING and args[0].is_cuda:
        tensors = list(tensors_in([args[0], args[2:]]))
    if any(tensor.is_cpu for tensor in written) or any(tensor.is_cpu and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda:0 and cpu")


@contextmanager
def _drawing_on_the_device() -> Iterator[None]:
    hosts = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _addmm_into_fp32(total: Tensor, left: Tensor, right: Tensor, _: torch.dtype, **options: Any) -> Tensor:
    return torch.addmm(total, left.float(), right.float(), **options)


def _histogram_of_integers(values: Tensor, *arguments: Any) -> Tensor:
    return torch.histc(values.float(), *arguments).to(values.dtype)


_CUDA_ONLY = {aten.addmm.dtype_out: _addmm_into_fp32, aten.histc.default: _histogram_of_integers}


def _compute(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = list(tensors_in([args, list(kwargs.values())]))
    if any(type(tensor).__torch_dispatch__ not in _KNOWN_DISPATCH for tensor in tensors):
        return NotImplemented  # a DTensor, say, comes back with its local tensors
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    reads_gpu, asked = any(tensor.is_cuda for tensor in tensors), kwargs.get("device")
    makes_gpu = reads_gpu if asked is None else asked.type == "cuda"
    if not reads_gpu and not makes_gpu:
        return operator(*args, **kwargs)

    written = _written(operator, args, kwargs)
    if reads_gpu and asked is None:
        _check_devices(operator, args, tensors, written)
    kwargs = {name: _mapped(_held, value) for name, value in kwargs.items()}
    if makes_gpu and asked is not None:
        kwargs["device"] = CPU
    with _drawing_on_the_device() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        result = _CUDA_ONLY.get(operator, operator)(*_mapped(_held, args), **kwargs)  # type: ignore[operator]
    for tensor in written:
        _follow_shape(tensor)
    given = {id(_held(tensor)): tensor for tensor in written}

    def returned(tensor: Tensor) -> Tensor:
        if id(tensor) in given:
            return given[id(tensor)]
        return GpuTensor(tensor) if makes_gpu else tensor

    return _mapped(returned, result)


def _follow_shape(tensor: Tensor) -> None:
    """After an operator that reshapes in place, or resizes its `out`."""
    if isinstance(tensor, GpuTensor) and (tensor.shape, tensor.stride()) != (tensor.held.shape, tensor.held.stride()):
        with torch._C._DisableTorchDispatch():
            tensor.data = GpuTensor(tensor.held)


_KNOWN_DISPATCH = (Tensor.__torch_dispatch__, GpuTensor.__torch_dispatch__)


class _Device(TorchDispatchMode):
    """Sees also the operators that make a GPU's tensor from none."""

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _compute(operator, args, kwargs or {})


def _enter_in_this_thread() -> None:
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device="cuda")` becomes a copy that a mode sees
    torch._C._push_on_torch_dispatch_stack(_Device())


def install() -> None:
    """A mode belongs to one thread. Autograd's threads inherit it, and Python's are given it as they start."""
    start = threading.Thread.start

    def start_with_device(thread: threading.Thread) -> None:
        run = thread.run

        def run_with_device() -> None:
            _enter_in_this_thread()
            try:
                run()
            finally:
                torch._C._pop_torch_dispatch_stack(None)

        thread.run = run_with_device  # type: ignore[method-assign]
        start(thread)

    threading.Thread.start = start_with_device  # type: ignore[method-assign, assignment]
    _enter_in_this_thread()
