"""Arrays among a function's variables share memory after a trip exactly where they did before it."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

import pyobjstore

MIB = 2**20


def random_view(array, choose):
    for _ in range(choose.randrange(4)):
        steps = (choose.choice([1, 1, 2, 3, -1, -2]) for _ in array.shape)
        array = array[tuple(slice(choose.randrange(3) or None, None, step) for step in steps)]
        array = choose.choice([array, array.T, array[None], np.broadcast_to(array, (2, *array.shape))])
    return array.view(np.uint8) if array.flags.c_contiguous and choose.random() < 0.2 else array


def test_random_views_keep_their_items_and_what_they_share():
    choose = random.Random(13)
    for _ in range(300):
        wholes = [np.arange(120, dtype=dtype).reshape(4, 5, 6) for dtype in ("f8", ">i2")]
        views = [random_view(choose.choice(wholes), choose) for _ in range(4)]
        copies = pyobjstore.put(lambda views=views: views).get()()
        for view, copy in zip(views, copies, strict=True):
            np.testing.assert_array_equal(copy, view, strict=True)
            shared = [np.shares_memory(copy, other) for other in copies]
            assert shared == [np.shares_memory(view, other) for other in views]


def test_what_no_view_uses_stays_behind_and_what_two_use_is_stored_once():
    whole = np.ones((1024, 1024))
    few = SimpleNamespace(head=whole[:2], row=whole[1], last=whole[-1], column=whole[5:-5, 0])
    assert pyobjstore.put(lambda: few).nbytes < MIB / 16
    most = whole[1:]
    assert pyobjstore.put(lambda: (whole, most)).nbytes < 8.1 * MIB


def test_views_that_are_only_arguments_arrive_apart_as_under_pickle():
    whole = np.ones(9)
    task = pyobjstore.share(lambda *views: np.shares_memory(*views) or not whole.all(), whole[:2], whole[1:])
    assert not task()


@pytest.mark.integration
def test_frames_of_pandas_that_share_memory_until_a_write_stay_apart():
    import pandas as pd

    frame = pd.DataFrame({"a": [1.0, 2.0]})
    renamed = frame.rename(columns={"a": "b"})

    def write():
        renamed.iloc[0, 0] = 9
        return frame.iloc[0, 0]

    assert pyobjstore.share(write)() == write() == 1


def test_tasks_that_differ_in_their_arguments_have_one_copy_of_large_views(gate, ledger):
    whole = np.zeros(MIB // 8)
    tail = whole[5:]

    def task(settings):
        gate.wait()
        whole[5] += settings.step
        return tail[0]

    with pyobjstore.Executor(1) as pool:
        tasks = [pool.submit(task, SimpleNamespace(step=step)) for step in range(4)]
        stored = ledger.nbytes()
        gate.open()
        assert [each.result() for each in tasks] == [0, 1, 2, 3] and MIB <= stored < 1.1 * MIB
