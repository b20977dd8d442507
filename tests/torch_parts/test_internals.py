"""What pyobjstore/torch/_internals.py assumes of torch. A failure here means that torch has changed."""

import datetime
import inspect
import re

import pytest

torch = pytest.importorskip("torch")

from pyobjstore.torch import _internals  # noqa: E402

pytestmark = pytest.mark.integration


def test_the_iterator_takes_its_queues_and_workers_from_the_context():
    iterator = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    made = re.findall(r"(\w+) = multiprocessing_context\.(\w+)\(", inspect.getsource(iterator))
    assert made == [
        ("_worker_result_queue", "Queue"),
        ("_workers_done_event", "Event"),
        ("index_queue", "Queue"),
        ("w", "Process"),
    ]
    assert "self._shutdown_workers()" in inspect.getsource(iterator.__del__)
    assert "self._get_iterator()" in inspect.getsource(torch.utils.data.DataLoader.__iter__)


def test_default_collate_looks_up_its_function_for_tensors(monkeypatch):
    assert _internals.default_collate_fn_map[torch.Tensor] is _internals.collate_tensor_fn
    monkeypatch.setitem(_internals.default_collate_fn_map, torch.Tensor, lambda batch, collate_fn_map: "ours")
    assert torch.utils.data.default_collate([{"x": torch.ones(1).numpy()}]) == {"x": "ours"}


def test_a_process_group_tells_its_timeout_and_its_store(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist, timeout = torch.distributed, datetime.timedelta(seconds=77)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        assert _internals.timeout_of(dist.group.WORLD) == timeout
        assert isinstance(_internals.key_value_store_of(dist.group.WORLD), dist.Store)
    finally:
        dist.destroy_process_group()
