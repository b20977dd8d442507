"""A transformers model keeps part of its state in its process, where plain pickle leaves it behind.

It gathers hidden states and attentions with forward hooks, installed when they are first asked for.
What to hook is in a registry that only a model's __init__ fills, and the hooks report to a global.
All of transformers' private names that the package uses are here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pyobjstore._codecs.builder import FrameBuilder, Reducer, Reduction
from pyobjstore._system import lazy


def find_reducer(cls: type) -> Reducer | None:
    # By name: importing these classes would import torch, which a tokenizer or a config does not need.
    bases = {base.__name__ for base in cls.__mro__ if str(base.__module__).startswith("transformers.")}
    if "PreTrainedModel" in bases:
        return _reduce_model
    return _reduce_hooks_global if "CompileableContextVar" in bases else None


def _reduce_hooks_global(_builder: FrameBuilder, _collector: Any) -> str:
    return "_active_collector"  # to pickle, a string means the reader's own global of that name


def _reduce_model(_builder: FrameBuilder, model: Any) -> Reduction:
    make, arguments, *rest = model.__reduce_ex__(5)
    if rest and type(rest[0]) is dict:
        # generate() compiles this on a GPU, and does so again if it is missing.
        rest[0] = {name: value for name, value in rest[0].items() if name != "_compiled_call"}
    last_hook_id = max((key for module in model.modules() for key in module._forward_hooks), default=-1)
    return new_model, (make, arguments, getattr(model, "_can_record_outputs", None), last_hook_id), *rest


def new_model(
    make: Callable[..., Any], arguments: tuple[Any, ...], what_to_hook: Any, last_hook_id: int
) -> Any:
    from torch.utils.hooks import RemovableHandle

    modeling_utils = lazy.module("transformers.modeling_utils")
    model = make(*arguments)
    # Older versions have no registry, or a plain dict with the same keys.
    if hasattr(modeling_utils, "_CAN_RECORD_REGISTRY"):
        modeling_utils._CAN_RECORD_REGISTRY.update({str(type(model)): what_to_hook})
    # Each process numbers hooks from 0, and a new hook replaces one with the same number.
    RemovableHandle.next_id = max(RemovableHandle.next_id, last_hook_id + 1)
    return model
