"""get(ref, device=...): copies a value's tensors to a GPU straight from the store's pages.

From ordinary memory CUDA copies through a staging buffer, at a fraction of the bus's speed. So the
object's pages are locked for it, and stay locked for later gets while the Ref lives.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from functools import cache, partial
from typing import Any

import numpy as np

from pyobjstore._codecs.reader import load_pieces
from pyobjstore._system import lazy
from pyobjstore.errors import InvalidArgumentError, ResourceError

_LOCK_FROM_BYTES = 1 << 20
# Locked objects cannot spill, so only this share of a store's capacity stays locked between gets.
_LOCKED_SHARE = 0.25
_FOR_EVERY_DEVICE = 1  # CU_MEMHOSTREGISTER_PORTABLE

_locked: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_locked.clear)


def load(ref: Any, device: Any) -> Any:
    """The value of `ref` with every tensor on `device`. A bare numpy array arrives as a tensor."""
    torch, device = _check(device)
    for_torch = lazy.module("pyobjstore._codecs.for_torch")
    pieces = ref._pieces()
    # Only an object's own pages are locked, so one that borrows takes CUDA's ordinary way.
    frame = torch.frombuffer(pieces[0], dtype=torch.uint8) if len(pieces) == 1 else torch.empty(0)
    upload = partial(_upload, torch, ref, frame, device)
    outer = for_torch.destination.get()
    try:
        for_torch.destination.set((device, upload))
        value = load_pieces(pieces, ref.refs())
    finally:
        for_torch.destination.set(outer)
    if type(value) is not np.ndarray:
        return value
    try:
        host = torch.from_numpy(value)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"an array of {value.dtype} cannot become a tensor: {error}") from error
    if device.type != "cuda" or not value.size or not value.flags.forc:
        return host.to(device)
    data = upload(torch.from_numpy(value.ravel("K").view(np.uint8)))
    return data.view(host.dtype).as_strided(host.shape, host.stride())


def _check(device: Any) -> tuple[Any, Any]:
    try:
        torch = lazy.module("torch")
    except ImportError as error:
        raise ResourceError("get(device=...) needs torch: pip install 'pyobjstore[torch]'") from error
    try:
        device = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidArgumentError(f"{device!r} is not a torch device: {error}") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise ResourceError(
            f"cannot get a value on {device}: this process sees {torch.cuda.device_count()} CUDA devices"
        )
    return torch, device


def _upload(torch: Any, ref: Any, frame: Any, device: Any, data: Any) -> Any:
    """A copy on `device` of `data`, bytes that usually lie in `frame`, the private view of `ref`."""
    start = data.data_ptr() - frame.data_ptr()
    worth_locking = device.type == "cuda" and len(frame) >= _LOCK_FROM_BYTES and 0 <= start < len(frame)
    if worth_locking and (pages := _locked_pages(torch, ref, device)) is not None:
        # This waits for the copy, so `pages` stays locked for as long as it is read.
        return pages[start : start + len(data)].to(device)
    return data.to(device, copy=True)


def _locked_pages(torch: Any, ref: Any, device: Any) -> Any:
    """The object's bytes as a page-locked tensor, or None where the driver refuses, as for a spill file."""
    try:
        return _locked[ref]
    except KeyError:
        pass
    room = _LOCKED_SHARE * ref.store.info().capacity - ref.nbytes
    for other in reversed(list(_locked)):
        room -= other.nbytes
        if room < 0:
            _locked.pop(other, None)

    view = ref.frame(shared=True)
    pages = torch.frombuffer(view, dtype=torch.uint8)
    address = ctypes.c_void_p(pages.data_ptr())
    if _call_driver(
        torch, device, "cuMemHostRegister_v2", address, ctypes.c_size_t(len(view)), _FOR_EVERY_DEVICE
    ):
        # The finalizer keeps the view, so the pages are unlocked before they are unmapped.
        weakref.finalize(pages, _unlock, torch, device, address, view, os.getpid()).atexit = False
    else:
        pages = None
    _locked[ref] = pages
    return pages


def _unlock(torch: Any, device: Any, address: Any, _view: memoryview, pid: int) -> None:
    if pid == os.getpid():  # a forked child cannot use CUDA
        _call_driver(torch, device, "cuMemHostUnregister", address)


def _call_driver(torch: Any, device: Any, function: str, *args: Any) -> bool:
    """Not through CUDA's runtime, which would report a refusal again at torch's next kernel."""
    if (driver := _driver()) is None:
        return False
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # gives this thread the device's context
        return not getattr(driver, function)(*args)


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:  # torch calls ROCm devices "cuda" too
        return None
