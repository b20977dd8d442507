"""torch tensors and storages, on the CPU or a CUDA device.

Pickling only notes each tensor as a view of its storage. Once all are known, tensor_layout.py picks
the bytes to keep, and the header records where each storage and view ended up.
"""

from __future__ import annotations

from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyobjstore._codecs import reader
from pyobjstore._codecs.builder import FrameBuilder, Reducer, Reduction
from pyobjstore._codecs.gather import add_array
from pyobjstore._codecs.tensor_layout import View, pack_views
from pyobjstore.errors import ResourceError

_DEVICES = ("cpu", "cuda")
# Borrowed memory cannot be resized, which quantization observers and `out=` do to small tensors.
_COPY_BELOW = 4096
# So many storages are the samples of a dataset rather than the state of a model.
_MANY_STORAGES = 4096
_COPY_BELOW_AMONG_MANY = 1024
_AS_NUMPY = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
}

# Set by get(device=...): where every storage goes, and the function that copies bytes there.
destination: ContextVar[tuple[Any, Any] | None] = ContextVar("pyobjstore.destination", default=None)


def find_reducer(cls: type) -> Reducer | None:
    if issubclass(cls, torch.Tensor):
        return _reduce_tensor
    if cls is torch.UntypedStorage:
        return _reduce_storage
    if cls is torch.TypedStorage:
        return _reduce_typed_storage
    return None


def _reduce_tensor(builder: FrameBuilder, tensor: Any) -> Any:
    if type(tensor) is torch.Tensor and not vars(tensor):
        is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
        if is_dense and tensor.device.type in _DEVICES:
            return load_tensor, _note_tensor(builder, tensor)
        # torch pickles these as dense tensors or storages, which come back here.
        return NotImplemented

    reduction = tensor.__reduce_ex__(5)
    if reduction[0] is torch._tensor._rebuild_from_type_v2:
        rebuild, cls, _, state = reduction[1]
        is_dense = rebuild in (torch._utils._rebuild_tensor_v2, torch._utils._rebuild_tensor_v3)
        if is_dense and tensor.device.type in _DEVICES:
            return reduction[0], (load_tensor, cls, _note_tensor(builder, tensor), state)
    return reduction


def _note_tensor(builder: FrameBuilder, tensor: Any) -> tuple[Any, ...]:
    shape = tuple(tensor.shape)
    view = View.of(tensor.storage_offset(), shape, tensor.stride(), tensor.element_size())
    index = _note_view(builder, tensor.untyped_storage(), view)
    return index, tensor.dtype, shape, tensor.requires_grad, tensor.is_conj(), tensor.is_neg()


def _reduce_storage(builder: FrameBuilder, storage: Any) -> Any:
    if storage.device.type not in _DEVICES:
        return NotImplemented
    return load_storage, (_note_view(builder, storage, View.of(0, (storage.nbytes(),), (1,), 1)),)


def _reduce_typed_storage(_builder: FrameBuilder, storage: Any) -> Reduction:
    return typed_storage, (storage._untyped_storage, storage.dtype)


def _note_view(builder: FrameBuilder, storage: Any, view: View) -> int:
    if view.nbytes and (view.end > storage.nbytes() or not storage.data_ptr()):
        raise ValueError("a tensor's storage has been freed or shrunk")
    builder.planners["torch"] = _plan
    views = builder.scratch.setdefault("torch", [])
    views.append((storage, view))
    return len(views) - 1


def _plan(builder: FrameBuilder) -> list[Any]:
    """Place each storage. Returns [[offset, nbytes, device], ...], [[storage, offset, strides], ...]."""
    noted = builder.scratch["torch"]
    by_storage: dict[int, list[int]] = {}
    for index, (storage, _) in enumerate(noted):
        by_storage.setdefault(storage._cdata, []).append(index)

    storages: list[Any] = []
    views: list[Any] = [None] * len(noted)
    for indexes in by_storage.values():
        storage = noted[indexes[0]][0]
        start = end = builder.data_nbytes
        places = {}
        kept = list(pack_views([noted[index][1] for index in indexes]))
        for part, members in kept:
            offset = _add_part(builder, storage, part, in_order=len(kept) > 1)
            start = offset if len(kept) == 1 else start
            end = offset + part.nbytes
            for view, (within, strides) in members.items():
                places[view] = [(offset - start + within) // view.itemsize, strides]
        for index in indexes:
            view = noted[index][1]
            views[index] = [len(storages), *places.get(view, (0, view.strides))]
        storages.append([start, end - start, str(storage.device)])
    return [storages, views]


def _add_part(builder: FrameBuilder, storage: Any, part: View, in_order: bool) -> int:
    if storage.device.type != "cpu":
        return builder.add_fill(partial(_download, storage, part), part.nbytes)
    # Tensor.numpy() would forbid resizing the caller's tensor for good, and knows no bfloat16.
    memory = SimpleNamespace(__array_interface__=part.interface(storage.data_ptr()), owner=storage)
    return add_array(builder, np.asarray(memory), in_order=in_order)


def _download(storage: Any, part: View, target: NDArray[np.uint8]) -> None:
    shape = (*part.shape, part.itemsize)
    source = torch.empty(0, dtype=torch.uint8, device=storage.device)
    source.set_(storage, part.start, shape, (*part.byte_strides, 1))
    torch.from_numpy(target).view(shape).copy_(source)


def load_storage(view_index: int) -> Any:
    frame = reader.loading.get()
    storages, views = frame.plans["torch"]
    index = views[view_index][0]
    if ("torch", index) not in frame.scratch:
        frame.scratch["torch", index] = _open_storage(*storages[index])
    return frame.scratch["torch", index]


def _open_storage(offset: int, nbytes: int, device: str) -> Any:
    upload = None
    if chosen := destination.get():
        device, upload = "cpu" if chosen[0].type == "cpu" else str(chosen[0]), chosen[1]
    elif device != "cpu" and torch.device(device).index >= torch.cuda.device_count():
        raise ResourceError(
            f"this value holds a tensor on {device}, but this process sees {torch.cuda.device_count()} "
            "CUDA devices. Use get(ref, device='cpu')"
        )
    if not nbytes:
        return torch.UntypedStorage(0, device=device)
    data = torch.frombuffer(reader.data_slice(offset, nbytes), dtype=torch.uint8)
    if device != "cpu" or _is_copied(nbytes, reader.loading.get().plans["torch"][0]):
        data = upload(data) if upload else data.to(device, copy=True)
    return data.untyped_storage()


def _is_copied(nbytes: int, storages: list[Any]) -> bool:
    return nbytes < (_COPY_BELOW if len(storages) < _MANY_STORAGES else _COPY_BELOW_AMONG_MANY)


def load_tensor(
    view_index: int, dtype: Any, shape: tuple[int, ...], requires_grad: bool, conj: bool, neg: bool
) -> Any:
    frame = reader.loading.get()
    storages, views = frame.plans["torch"]
    index, offset, strides = views[view_index]
    start, nbytes, device = storages[index]
    is_plain = device == "cpu" and dtype in _AS_NUMPY and not destination.get()
    if is_plain and len(storages) == len(views) and not _is_copied(nbytes, storages):
        # No storage is shared, so each tensor may make its own, which is several times quicker.
        item = _AS_NUMPY[dtype]
        steps = [step * item.itemsize for step in strides]
        tensor = torch.from_numpy(np.ndarray(shape, item, frame.buffer(start, nbytes), 0, steps))
    else:
        storage = load_storage(view_index)
        tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
    if conj:
        torch._C._set_conj(tensor, True)
    if neg:
        torch._C._set_neg(tensor, True)
    if requires_grad:
        tensor.requires_grad = True
    return tensor


def typed_storage(storage: Any, dtype: Any) -> Any:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
