import os
import signal

from tests.crash.lock import die_in_lock, stopped_in_lock


def test_the_next_call_recovers_from_a_death_inside_the_lock(store):
    ref = store.put(b"kept", "name")
    die_in_lock(store)
    assert ref.get() == b"kept"
    assert store.stats().recoveries == 1


def test_a_process_that_was_only_stopped_is_not_taken_for_dead(store):
    with stopped_in_lock(store) as pid:
        os.kill(pid, signal.SIGCONT)
        assert store.stats().recoveries == 0
