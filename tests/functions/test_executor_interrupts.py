"""Signal handlers run between any two lines of the caller's thread, and may raise or use the Executor."""

import pytest

from tests.support import run_script

# Calls `act` in place of a handler, before the nth line that `block` runs in the Executor's code.
AT_EACH_LINE = """
import atexit, inspect, itertools, linecache, os, sys, time, numpy, pyobjstore
FOLDER = os.path.dirname(inspect.getfile(pyobjstore.Executor))
reached = set()
atexit.register(lambda: print(*reached))

def reaches(n, act, block):
    lines = itertools.count()
    entered = set()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(FOLDER):
            return None
        place = frame.f_code, frame.f_lineno
        # The end of a `with` block counts as its first line again, but no handler runs there.
        is_exit = place in entered and "with " in linecache.getline(place[0].co_filename, place[1])
        entered.add(place)
        if event == "line" and not is_exit and next(lines) == n:
            reached.add(frame.f_code.co_name)
            act()
        return trace

    sys.settrace(trace)
    try:
        block()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return next(lines) > n

def interrupt():
    raise KeyboardInterrupt
"""


def run_at_each_line(code, *args, reaching, **options):
    """`reaching` names functions in which the script must have acted, or it has tested nothing."""
    assert set(reaching.split()) <= set(run_script(AT_EACH_LINE + code, *args, **options).split())


def test_interrupts_at_every_line_use_up_no_permits():
    run_at_each_line(
        """
with pyobjstore.Executor(1) as pool:
    for _ in range(100):
        for n in itertools.count():
            if not reaches(n, interrupt, lambda: pool.submit(abs, -7).result(10)):
                break
            assert pool.submit(abs, -n).result(10) == n
""",
        reaching="submit add _send issue write watch _settle_watched finish",
    )


def test_an_interrupted_submit_leaves_nothing_in_the_store():
    run_at_each_line(
        """
import gc
with pyobjstore.Executor(1) as pool:
    for n in itertools.count():
        if not reaches(n, interrupt, lambda: pool.submit(len, numpy.full(20_000, n)).result(10)):
            break
    deadline = time.monotonic() + 10
    while pyobjstore.stats().objects:
        assert time.monotonic() < deadline
        gc.collect()
""",
        reaching="submit take_out_array copy_of _charge add",
    )


def test_a_task_whose_cancel_was_interrupted_still_ends(tmp_path):
    run_at_each_line(
        """
import concurrent.futures, os
gate = sys.argv[1]
os.mkfifo(gate)
with pyobjstore.Executor(1) as pool:
    for n in itertools.count():
        first, task = pool.submit(lambda: open(gate).read()), pool.submit(abs, -7)
        was_reached = reaches(n, interrupt, task.cancel)
        open(gate, "w").close()
        first.result()
        assert concurrent.futures.wait([task], 10).done or pool.kill_workers(), n
        assert task.cancelled() or task.result() == 7
        if not was_reached:
            break
""",
        tmp_path / "gate",
        reaching="cancel withdraw claim _release",
    )


@pytest.mark.parametrize("stop", ["pool.shutdown", "pool.kill_workers"])
def test_a_handler_can_shut_down_at_any_line(stop):
    run_at_each_line(
        f"""
import concurrent.futures

def work():
    try:
        pool.submit(time.sleep, 0.002).result(20)
    except (RuntimeError, concurrent.futures.CancelledError, pyobjstore.WorkerDiedError):
        pass

for n in itertools.count(20, 9):
    with pyobjstore.Executor(1) as pool:
        pool.submit(int).result()
        if not reaches(n, {stop}, work):
            break
""",
        timeout=30,
        reaching="add watch",
    )


def test_an_interrupted_shutdown_can_be_repeated_and_leaves_no_task_pending():
    run_at_each_line(
        """
import concurrent.futures
for n in itertools.count():
    pool = pyobjstore.Executor(1)
    tasks = [pool.submit(int) for _ in range(2)]
    was_reached = reaches(n, interrupt, lambda: pool.shutdown(cancel_futures=True))
    pool.shutdown()
    assert not concurrent.futures.wait(tasks, 0).not_done, n
    if not was_reached:
        break
""",
        reaching="shutdown shut_down stop_adding _cancel_waiting",
    )
