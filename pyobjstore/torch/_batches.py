"""How a worker collates a batch into the store, and how the main process reads it.

In a worker, torch's `default_collate` stacks tensors into new files in /dev/shm. Here it stacks each large
one into a *block*: a draft that the tensor keeps open. So `collate_fn` can go on changing the tensor, and
one that it throws away is freed. Sending the batch seals the blocks that it uses, and copies all the rest.

A block has one reader, so that reader gets the store's own pages, which it can write at no cost.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import pyobjstore
from pyobjstore._codecs import plain
from pyobjstore.torch import _internals
from pyobjstore.torch._pickling import ByNamePickler

# A smaller tensor is copied in less time than a block takes to make.
_BLOCK_FROM_BYTES = 512 << 10


class _Block(np.ndarray[Any, Any]):
    """A draft's bytes. A storage keeps this array, and so the draft."""

    draft: pyobjstore.Draft


# By address.
_open_blocks: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()


def collate_into(store: pyobjstore.Store) -> None:
    """From now on this process's `default_collate` stacks into the store, whoever calls it."""
    functions = _internals.default_collate_fn_map
    if functions[torch.Tensor] is _internals.collate_tensor_fn:  # else the program has chosen its own
        functions[torch.Tensor] = functools.partial(_stack, store)


def _stack(store: pyobjstore.Store, samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    first = samples[0]
    if not first.is_cpu or first.layout is not torch.strided or first.is_nested or first.is_quantized:
        return _internals.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)
    shape, step = (len(samples), *first.shape), first.nbytes
    nbytes = step * len(samples)
    if nbytes < _BLOCK_FROM_BYTES or type(first) is not torch.Tensor:
        return torch.stack(samples, out=first.new_empty(shape))

    draft = store.create(nbytes, "uint8", mutable=True)
    # The store's own copy is about twice as fast as torch's, and spares filling the draft with zeros.
    is_plain_copy = all(_stacks_as_bytes(sample, first) for sample in samples)
    if is_plain_copy:
        sources = [(ctypes.c_char * step).from_address(sample.data_ptr()) for sample in samples]
        draft.write_many(range(draft.nbytes - nbytes, draft.nbytes, step), sources)
    block = draft.array.view(_Block)
    block.draft = draft
    stacked = torch.frombuffer(block, dtype=first.dtype).view(shape)
    _open_blocks[stacked.data_ptr()] = block
    return stacked if is_plain_copy else torch.stack(samples, out=stacked)


def _stacks_as_bytes(sample: Any, first: Any) -> bool:
    return (
        type(sample) is torch.Tensor
        and sample.is_cpu
        and sample.layout is torch.strided
        and not (sample.is_nested or sample.requires_grad or sample.is_conj() or sample.is_neg())
        and (sample.dtype, sample.shape) == (first.dtype, first.shape)
        and sample.is_contiguous()
        and sample.data_ptr() != 0
    )


def message_for(batch: Any) -> Any:
    """What to put in a queue. It seals the blocks that `batch` uses."""
    if plain.dumps(batch) is not None:  # such as indexes, which a queue passes in one step
        return batch
    return pyobjstore.serialize(batch, pickler=_BatchPickler)


class _Sealed:
    """Pickles as the storage of a block. All the tensors of a block name one of these, and so share it."""

    def __init__(self, ref: pyobjstore.Ref[Any]) -> None:
        self.ref = ref

    def __reduce__(self) -> Any:
        return _open_storage, (self.ref,)


class _BatchPickler(ByNamePickler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sealed: dict[int, _Sealed] = {}

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.Tensor and (_open_blocks or self._sealed) and _is_plain_view(obj):
            address = obj.untyped_storage().data_ptr()
            if (block := _open_blocks.pop(address, None)) is not None:
                self._sealed[address] = _Sealed(block.draft.seal())
            if sealed := self._sealed.get(address):
                return _view_of, (sealed, obj.dtype, obj.storage_offset(), tuple(obj.shape), obj.stride())
        return super().reducer_override(obj)


def _is_plain_view(tensor: Any) -> bool:
    """Whether a storage, a dtype and a layout say all there is to say about it."""
    has_more = tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    return tensor.layout is torch.strided and not (has_more or tensor.is_nested or tensor.is_quantized)


def _open_storage(ref: pyobjstore.Ref[Any]) -> Any:
    return torch.from_numpy(ref.get(shared=True)).untyped_storage()


def _view_of(storage: Any, dtype: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
