import contextlib
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyobjstore
from tests.crash import payloads
from tests.crash.lock import stopped_in_lock
from tests.support import eventually, start_script

MIB = 1 << 20


@contextlib.contextmanager
def victim(store, code):
    """Runs `code` with `store`, and gives the process and the line that it prints. Then it waits."""
    script = (
        "import pickle, sys\nimport numpy as np\nstore = pickle.loads(bytes.fromhex(sys.argv[1]))\n"
        f"{code}\nsys.stdout.flush()\nsys.stdin.read()"
    )
    with start_script(script, pickle.dumps(store).hex()) as process:
        try:
            line = process.stdout.readline()
            assert line, "the process failed"
            yield process, line.strip()
        finally:
            process.kill()


def kill_and_leave_a_zombie(process):
    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)


@pytest.mark.parametrize("length", [10, MIB])
def test_a_half_written_object_never_replaces_a_whole_one(store, length):
    store.put(payloads.make(7, 100), "name")
    code = f"draft = store.create({length}, 'u8', 'name', replace=True); draft.array[:5] = 1; print('half')"
    with victim(store, code):
        assert payloads.seed_of(store.get("name")) == 7
    assert payloads.seed_of(store.get("name")) == 7
    assert [info.name for info in store.objects()] == ["name"]


def test_ordinary_calls_free_what_a_killed_process_held_before_anyone_waits_for_it(store):
    mine = store.put(1)
    code = "ref = store.put([store.put(np.ones(100_000))]); array = ref.get()[0].get(); print(ref.token)"
    with victim(store, code) as (process, token):
        assert pyobjstore.Ref.from_token(token).exists()
        kill_and_leave_a_zombie(process)
        eventually(lambda: mine.get() and not pyobjstore.Ref.from_token(token).exists())
        assert store.stats().objects == 1


def test_a_put_takes_a_killed_process_s_memory_rather_than_spill(tmp_path):
    store = pyobjstore.Store(capacity=16 * MIB, spill_dir=tmp_path)
    code = f"array = store.put(np.ones({12 * MIB}, 'u1')).get(); print('full')"
    with victim(store, code) as (process, _):
        kill_and_leave_a_zombie(process)
        ref = store.put(np.ones(12 * MIB, "u1"))
    assert [(info.token, info.state) for info in store.objects()] == [(ref.token, "memory")]


def test_all_who_wait_for_the_lock_carry_on_when_its_holder_is_killed(store):
    refs = [store.put(payloads.make(seed, 10 * seed**3)) for seed in range(1, 30)]
    with ThreadPoolExecutor(4) as pool:
        with stopped_in_lock(store):
            reads = [pool.submit(ref.get) for ref in refs]
            time.sleep(0.1)
            assert not any(read.done() for read in reads)
        assert [payloads.seed_of(read.result(30)) for read in reads] == list(range(1, 30))
    assert store.stats().recoveries == 1
