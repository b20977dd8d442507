"""allreduce_hook: averages DDP's gradients through a Group on each machine, and gloo between machines.

The first rank of a machine is its *leader*. Only the leaders use the network, so a link carries each bucket
once, rather than for every step of a ring of all the ranks.
"""

# DDP compares the hook's annotations with classes, so this module must not turn them into strings.

import contextlib
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import pyobjstore
from pyobjstore.errors import InvalidArgumentError
from pyobjstore.torch import _internals


class _Machines:
    """The ranks of a process group, sorted into machines. All of them must make this at the same point."""

    def __init__(self, process_group: Any) -> None:
        rank, size = dist.get_rank(process_group), dist.get_world_size(process_group)
        # Ranks are on one machine, for our purpose, if they have the same store.
        told: list[Any] = [None] * size
        dist.all_gather_object(told, (pyobjstore.job_store().info().id, uuid.uuid4().hex), process_group)
        by_store: dict[str, list[int]] = {}
        for other, (store_id, _) in enumerate(told):
            by_store.setdefault(store_id, []).append(other)
        self.count = len(by_store)
        # Under MPI, the leaders would have no key-value store through which to find each other.
        self.is_of_use = self.count < size and (self.count == 1 or dist.get_backend(process_group) != "mpi")
        if not self.is_of_use:
            return

        here = by_store[told[rank][0]]
        timeout = _internals.timeout_of(process_group)
        self._share = len(here) / size
        self._group = pyobjstore.Group(told[here[0]][1], here.index(rank), len(here), timeout.total_seconds())
        if self.count > 1:
            self._thread = ThreadPoolExecutor(1, "pyobjstore-allreduce")
        if self.count > 1 and rank == here[0]:
            # Not `new_group`, which needs ranks outside this process group to take part.
            meeting_place = dist.PrefixStore(told[0][1], _internals.key_value_store_of(process_group))
            place = list(by_store.values()).index(here)
            self._leaders = dist.ProcessGroupGloo(meeting_place, place, self.count, timeout)

    def average(self, gradients: Any) -> Any:
        """A future of `gradients`, averaged in place."""
        done = torch.futures.Future()
        if self.count == 1:  # the work is all for the processor, so nothing is won by overlapping it
            self._group.allreduce(gradients, "mean")
            done.set_result(gradients)
            return done
        self._thread.submit(self._average_across, gradients).add_done_callback(done.set_result)
        return done.then(lambda finished: finished.value().result())  # an error here reaches backward()

    def _average_across(self, gradients: Any) -> Any:
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._group.close)  # or the ranks here would wait for a leader that has failed
            self._group.allreduce(gradients, "mean")
            if self._group.rank == 0:
                self._leaders.allreduce([gradients.mul_(self._share)]).wait()
            self._group.broadcast(gradients)
            on_error.pop_all()
        return gradients


_machines: weakref.WeakKeyDictionary[Any, _Machines] = weakref.WeakKeyDictionary()


def allreduce_hook(process_group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """For `model.register_comm_hook(process_group, allreduce_hook)`. None means the default group."""
    if not (process_group is None or isinstance(process_group, dist.ProcessGroup)):
        raise InvalidArgumentError(
            f"allreduce_hook's state must be the model's process group or None, not {process_group!r:.60}"
        )
    gradients = bucket.buffer()
    if gradients.is_cpu and gradients.layout is torch.strided:
        process_group = dist.group.WORLD if process_group is None else process_group
        if process_group not in _machines:
            _machines[process_group] = _Machines(process_group)
        if (machines := _machines[process_group]).is_of_use:
            return machines.average(gradients)
    return default_hooks.allreduce_hook(process_group, bucket)
