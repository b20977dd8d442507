"""Ray keeps a pickle and loads it any number of times, so loading leaves the ticket alone.

Ray counts the ObjectRefs inside an argument, a result or a `ray.put` value, through retries and lineage. So
such a pickle also carries an empty Ray object, its *marker*, and the ticket ends when Ray frees that.

Ray keeps its other pickles, such as remote functions and Tune's trainables, for as long as it runs. Every
ticket is therefore tied to the socket of this machine's raylet, and ends with that at the latest.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import ray

from pyobjstore._carriers import Reduction, call_stack, descriptors, tickets
from pyobjstore._discovery.token import decode
from pyobjstore._store.ref import Ref

# These send their pickles past Ray's counting, and load them once.
_UNCOUNTED = ("ray.experimental.channel.", "ray.util.client.")

_kept_until_init: list[Ref[Any]] = []
_watched: set[str] = set()  # the tickets of results that this process owns and has loaded


def reduce(ref: Ref[Any], call: FrameType) -> Reduction | None:
    outside = (caller for caller in call_stack.callers(call) if caller.f_globals is not call.f_globals)
    calls = list(itertools.takewhile(lambda caller: call_stack.name_of(caller).startswith("ray."), outside))
    if not calls or any(call_stack.name_of(caller).startswith(_UNCOUNTED) for caller in calls):
        return None
    if call_stack.name_of(calls[0]) == "ray.dag.py_obj_scanner.find_nodes":
        return Ref, (ref.token,)  # a graph searches its own arguments, which it keeps
    if call_stack.name_of(calls[0]) == "ray._private.serialization._serialize_to_pickle5" and _can_watch():
        sender = next((caller for caller in calls if caller.f_globals is not calls[0].f_globals), None)
        if not (sender and _makes_restartable_actor(sender)):
            return _while_counted(ref, call_stack.scratch(call), sender)
    return _while_ray_runs(ref)


def _makes_restartable_actor(sender: FrameType) -> bool:
    """Ray stops counting an actor's arguments once it has started, yet loads them again at a restart."""
    return (
        call_stack.name_of(sender) == "ray.actor._remote" and call_stack.variable(sender, "max_restarts") != 0
    )


def _worker() -> Any:
    return ray._private.worker.global_worker


def _can_watch() -> bool:
    """Whether Ray tells us when it frees an object. Older versions do not."""
    return hasattr(getattr(_worker(), "core_worker", None), "add_object_out_of_scope_callback")


def _raylet() -> int:
    path = getattr(_worker().node, "raylet_socket_name", None)
    return descriptors.unix_server(path) if path else 0


def _while_counted(ref: Ref[Any], scratch: dict[Any, Any], sender: FrameType | None) -> Reduction | None:
    if not scratch:  # one marker serves all the Refs of a pickle
        taken: list[str] = []
        scratch.update(marker=ray.put(b""), taken=taken)
        _when_freed(scratch["marker"], lambda: tickets.end(*taken))
        # Ray drops the ObjectRefs in a small argument just before it counts them for the task, so the call
        # that submits it keeps the marker. A worker's main loop sends results, and never returns.
        if sender and call_stack.name_of(sender) != "ray._private.worker.main_loop":
            call_stack.scratch(sender)[scratch["marker"]] = None
    if (ticket := tickets.take(ref, _raylet())) is None:
        return None
    scratch["taken"].append(ticket)
    return _load_counted, (ticket, scratch["marker"])


def _load_counted(ticket: str, marker: Any) -> Ref[Any]:
    ref: Ref[Any] = Ref(tickets.without(ticket))
    if ref.is_remote:
        weakref.finalize(ref, id, marker)  # an unfetched Ref holds nothing, so it keeps the marker
    elif ticket not in _watched and not decode(ticket).source:  # another machine may have the marker
        _stand_in_for_maker(ticket, marker.binary())
    return ref


def _stand_in_for_maker(ticket: str, marker_id: bytes) -> None:
    """Ray reports a marker's end only to its maker, and an actor often dies before its results do.

    So the process that owns a result also ends the ticket, when both the result and the marker are gone. The
    marker lasts longer if Ray has copied a small result into the arguments of another task.
    """

    def end_if_unused() -> None:
        _watched.discard(ticket)
        if _worker().connected:
            try:
                _worker().core_worker.get_owner_address(ray.ObjectRef(marker_id))
            except ValueError:  # nothing in this process refers to it
                tickets.end(ticket)

    if result := _worker().get_serialization_context().get_outer_object_ref():
        with contextlib.suppress(ValueError):  # another process owns it
            _when_freed(result, end_if_unused)
            _watched.add(ticket)


def _when_freed(owned: object, action: Callable[[], None]) -> None:
    _worker().core_worker.add_object_out_of_scope_callback(owned, lambda _: action())


def _while_ray_runs(ref: Ref[Any]) -> Reduction | None:
    if not _worker().connected:
        _kept_until_init.append(ref)
        return Ref, (ref.token,)
    ticket = tickets.take(ref, _raylet())
    return None if ticket is None else (Ref, (tickets.without(ticket),))


def _after_init() -> None:
    while _kept_until_init:
        _while_ray_runs(_kept_until_init.pop())


getattr(ray._private.worker, "_post_init_hooks", []).append(_after_init)
