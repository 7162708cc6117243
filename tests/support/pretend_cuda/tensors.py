"""CPU tensors that act as CUDA tensors do. A mark on the storage says which they are."""

import threading
import weakref

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from tests.support.pretend_cuda import streams
from tests.support.pretend_cuda.streams import DEVICE

_ATTRIBUTES = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
_READ_BY_THE_HOST = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__"),
    *("__repr__", "__format__", "equal", "allclose", "is_nonzero"),
    # The size of the result depends on the values, or torch looks at a solver's status.
    *("nonzero", "argwhere", "masked_select", "unique"),
    *("linalg_solve", "linalg_inv", "linalg_cholesky", "linalg_pinv", "linalg_svd"),
}
_FROM_HOST_DATA = {"tensor", "as_tensor", "new_tensor", "asarray"}
_TAKE_ANY_DEVICE = {
    *("copy_", "view_as", "expand_as", "reshape_as", "__getitem__"),
    *("_has_compatible_shallow_copy_type", "__set__"),  # How a module moves its parameters.
}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__iand__"}
_MATRIX_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "einsum", "addmm", "baddbmm"}

_addressed = weakref.WeakSet()


class Memory:
    """One allocation on the device."""

    last_write = (0, 0)
    addresses = range(0)


def _storage(x):
    """A batched tensor has none, and carries its mark itself."""
    while _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    return x.untyped_storage() if torch._C._has_storage(x) else x


def memory_of(x):
    """None for a tensor on the host."""
    with torch._C.DisableTorchFunction():
        return getattr(_storage(x), "pretend_memory", None)


def memory_at(address):
    """None unless it lies in a live tensor on the device, whose address was asked for."""
    return next((memory for memory in list(_addressed) if address in memory.addresses), None)


def _mark(x):
    with torch._C.DisableTorchFunction():
        return vars(_storage(x)).setdefault("pretend_memory", Memory())


def _tensors_in(nested):
    if isinstance(nested, Tensor):
        return [nested]
    if isinstance(nested, dict):
        nested = tuple(nested.values())
    if isinstance(nested, (list, tuple)):
        return [x for item in nested for x in _tensors_in(item)]
    return []


def _is_cuda(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device.type == "cuda"


class OnGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return _attribute(function, args[0])
        if name == "pin_memory":
            pinned = args[0].clone()
            _storage(pinned).is_pretend_pinned = True
            return pinned
        if name in ("to", "cuda", "cpu", "type_as") and isinstance(args[0], Tensor):
            return _moved(name, *args, **kwargs)
        if name == "data_ptr" and (memory := memory_of(args[0])):
            storage = _storage(args[0])
            memory.addresses = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
            _addressed.add(memory)
        if name in _FROM_HOST_DATA:
            return _from_data(function, name, args, kwargs)
        if function is torch.autograd.grad:
            return _gradients(function, args, kwargs)
        return _operation(function, name, args, kwargs)


def _attribute(getter, x):
    name, value = getattr(getter.__self__, "__name__", ""), getter(x)
    if name == "grad" and value is not None and memory_of(x):
        _mark(value)
    return _ATTRIBUTES[name] if name in _ATTRIBUTES and memory_of(x) else value


def _gradients(function, args, kwargs):
    found = function(*args, **kwargs)
    for x, gradient in zip(_tensors_in(args[1]), found):
        if gradient is not None and memory_of(x):
            _mark(gradient)
    return found


def _moved(name, x, *args, copy=False, **kwargs):
    was_on_gpu = memory_of(x) is not None
    if name in ("cuda", "cpu"):
        to_gpu, dtype = name == "cuda", None
    elif args and isinstance(args[0], Tensor):
        to_gpu, dtype = memory_of(args[0]) is not None, args[0].dtype
    else:
        device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return x.to(device)
        to_gpu = was_on_gpu if device is None else _is_cuda(device)
    layout = kwargs.get("memory_format", torch.preserve_format)

    def convert(x):
        return x.to(dtype or x.dtype, copy=copy or to_gpu != was_on_gpu, memory_format=layout)

    if to_gpu == was_on_gpu:
        return _operation(convert, "to", (x,), {})
    result = convert(x)
    reads, writes = ([memory_of(x)], []) if was_on_gpu else ([], [_mark(result)])
    streams.current().queue("A copy", reads, writes)
    streams.make_host_wait("a copy between the host and the device")
    return result


def _from_data(function, name, args, kwargs):
    device = kwargs.pop("device", None)
    data = args[name == "new_tensor"] if args else kwargs["data"]
    inside = _tensors_in(data)
    if device is None:
        like = args[0] if name == "new_tensor" else data
        device = DEVICE if isinstance(like, Tensor) and memory_of(like) else "cpu"
    if isinstance(data, Tensor):
        return _moved("to", _operation(function, name, args, kwargs), device)
    if any(map(memory_of, inside)):
        streams.make_host_wait("a list of tensors")
    wants_grad = kwargs.pop("requires_grad", False)
    return _moved("to", function(*args, **kwargs), device).requires_grad_(wants_grad)


def _operation(function, name, args, kwargs):
    inputs = _tensors_in((args, kwargs))
    memories = [memory_of(x) for x in inputs]
    on_gpu = makes_on_gpu = any(memories)
    if kwargs.get("device") is not None:
        makes_on_gpu = _is_cuda(kwargs["device"])
        kwargs["device"] = "cpu" if makes_on_gpu else kwargs["device"]
    if not (on_gpu or makes_on_gpu):
        return function(*args, **kwargs)
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    on_host = [x for x, memory in zip(inputs, memories) if memory is None]
    if on_gpu:
        _check_devices(name, args, on_host)
    if name in _MATRIX_PRODUCTS and torch.backends.cuda.matmul.allow_tf32:
        args = [_as_tf32(x) if isinstance(x, Tensor) else x for x in args]

    is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    if name == "set_":  # It changes which memory a tensor has, and no number.
        return function(*args, **kwargs)
    result = args[0] if is_in_place and streams.is_capturing() else function(*args, **kwargs)
    known = [_storage(x) for x in inputs]
    new = [y for y in _tensors_in(result) if not any(_storage(y) is x for x in known)]
    written = [_mark(y) for y in new if makes_on_gpu]
    written += [memory_of(x) for x in _tensors_in([args[:is_in_place], kwargs.get("out")])]
    waits = on_gpu and _waits(name, args, kwargs, on_host)

    def again():
        if "empty" in name:  # An allocation is no work for the device.
            return
        repeated = _tensors_in(function(*args, **kwargs))
        for y, value in zip(_tensors_in(result), repeated if new else ()):
            y.copy_(value)

    if written or waits:
        takes_only_a_shape = name.startswith("new_") or name.endswith("_like")
        reads = [] if takes_only_a_shape else filter(None, memories)
        streams.current().queue(name, reads, filter(None, written), again)
    if waits:
        streams.make_host_wait(name)
    return result


def _indices(args):
    return args[1] if isinstance(args[1], tuple) else (args[1],)


def _check_devices(name, args, on_host):
    """A tensor with no axes counts as a number."""
    if name in ("__getitem__", "__setitem__"):
        selectors = [x for x in _tensors_in(args[1]) if x.ndim]
        if memory_of(args[0]) is None and any(map(memory_of, selectors)):
            raise RuntimeError("indices should be either on cpu or on the same device")
        values = _tensors_in(args[2:]) if selectors else []
        on_host = [x for x in values if bool(memory_of(x)) != bool(memory_of(args[0]))]
    if name not in _TAKE_ANY_DEVICE and any(x.ndim for x in on_host):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu"
        )


def _waits(name, args, kwargs, on_host):
    if name == "copy_" and on_host:
        is_pinned = hasattr(_storage(on_host[0]), "is_pretend_pinned")
        return not (is_pinned and kwargs.get("non_blocking"))
    if name in ("__getitem__", "__setitem__"):
        selectors = _tensors_in(args[1])
        fills = name == "__setitem__" and not isinstance(args[2], Tensor) and len(selectors) == 1
        return (
            any(x.ndim for x in on_host)
            or any(isinstance(index, list) for index in _indices(args))
            or any(x.dtype == torch.bool and not fills for x in selectors)
            or any(x.ndim == 0 and memory_of(x) for x in selectors)
        )
    return name in _READ_BY_THE_HOST or (name == "where" and len(args) == 1 and not kwargs)


def _as_tf32(x):
    """With ten bits of mantissa."""
    if x.dtype != torch.float32:
        return x
    rounded = ((x.detach().contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return x + (rounded - x.detach())


def install(patch):
    """A mode holds in one thread only, and not inside a function that it is handling."""

    def on_gpu(function):
        def entered(*args, **kwargs):
            with OnGpu():
                return function(*args, **kwargs)

        return entered

    def marking(backward):
        """Autograd makes a function's cotangents in C++, where the mode does not see it."""

        def marked(ctx, *cotangents):
            if any(map(memory_of, _tensors_in(ctx.saved_tensors))):
                for x in _tensors_in(cotangents):
                    _mark(x)
            return backward(ctx, *cotangents)

        return marked

    patch.setattr(threading.Thread, "run", on_gpu(threading.Thread.run))
    patch.setattr(
        torch.autograd, "_engine_run_backward", on_gpu(torch.autograd._engine_run_backward)
    )
    patch.setattr(BackwardCFunction, "apply", marking(BackwardCFunction.apply))
