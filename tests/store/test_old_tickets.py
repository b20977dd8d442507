"""What ordinary calls do about pickles that nobody loads. Clocks are set ahead, to save waiting."""

import os
import pickle
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

import pyobjstore
from pyobjstore._system.binding import call, lib
from tests.namespaces import unshare
from tests.store.helpers import MIB, allocated_bytes, kill, pattern, spill_files
from tests.support import run_script

# A child gets the clock that its parent has set for it.
CALLS_LATER = """
    import ctypes, os, sys, pyobjstore
    store = pyobjstore.Store(sys.argv[1])
    for seconds in sys.argv[2:]:
        assert ctypes.CDLL(None).unshare(0x80) == 0  # CLONE_NEWTIME
        with open("/proc/self/timens_offsets", "w") as offsets:
            offsets.write(f"monotonic {seconds} 0")
        if not os.fork():
            store.stats()
            os._exit(0)
        assert os.wait()[1] == 0
"""


def run_beside(store, code, *arguments, prefix):
    info = store.info()
    run_script(code, info.name, *arguments, env={"PYOBJSTORE_DIR": Path(info.path).parent}, prefix=prefix)


def call_after(store, *seconds, prefix=()):
    run_beside(store, CALLS_LATER, *seconds, prefix=[*unshare("--time", "--fork"), *prefix])


@pytest.fixture
def named(store_name, tmp_path):
    with pyobjstore.Store(store_name, capacity="32MiB", spill_dir=tmp_path) as store:
        yield store
        store.check()


def beside_its_callers(scenario):
    """An ordinary user sets clocks in a user namespace, from which no process outside can be looked into."""

    def test(tmp_path):
        code = f"""
            import pyobjstore, {__name__} as tests
            tests.{scenario.__name__}.scenario(store := pyobjstore.Store("pipes"))
            store.check()
        """
        env = {"PYOBJSTORE_DIR": tmp_path, "PYTHONPATH": Path(__file__).parents[2]}
        run_script(code, env=env, prefix=unshare("--time", "--pid", "--fork", "--mount-proc"))

    test.scenario = scenario
    return test


def send_through(store, fd):
    """Returns the token of an object that only a ticket for this pipe keeps."""
    ref = store.put(fd)
    call(lib.pos_ticket_for_pipe, store._open().handle, ref._id, os.fstat(fd).st_ino)
    return ref.token


def exists(token):
    return pyobjstore.Ref.from_token(token).exists()


@beside_its_callers
def test_a_ticket_ends_once_no_process_has_its_pipe_or_socket_open(named):
    closed, ours, strangers = os.pipe(), os.pipe(), os.pipe()
    with socket.socket(socket.AF_UNIX) as open_socket:
        with socket.socket(socket.AF_UNIX) as closed_socket:
            ending = [send_through(named, fd) for fd in (closed[1], closed_socket.fileno())]
        lasting = [send_through(named, fd) for fd in (ours[1], strangers[1], open_socket.fileno())]
        plain = pickle.dumps(named.put("plain"))
        stranger = subprocess.Popen(["sleep", "60"], stdin=strangers[0])
        for fd in (*closed, *strangers, ours[1]):
            os.close(fd)
        call_after(named, 7, 13)
        assert named.stats().objects == 6
        call_after(named, 19, 25, 31)
        assert list(map(exists, ending + lasting)) == [False, False, True, True, True]
    kill(stranger)
    os.close(ours[0])
    call_after(named, 37, 43, 49)
    assert named.stats().objects == 1 and pickle.loads(plain).get() == "plain"


@beside_its_callers
def test_a_pipe_that_was_in_flight_for_two_looks_starts_afresh(named):
    sender, receiver = socket.socketpair()
    with sender, receiver:
        fd, writer = os.pipe()
        token = send_through(named, writer)
        os.close(writer)
        for start in (7, 25):
            socket.send_fds(sender, [b"x"], [fd])
            os.close(fd)
            call_after(named, start, start + 6)
            (fd,) = socket.recv_fds(receiver, 1, 1)[1]
            call_after(named, start + 12)
        os.close(fd)
    assert exists(token)


@beside_its_callers
def test_a_pipe_counts_as_open_where_processes_are_out_of_sight(named):
    reader, writer = os.pipe()
    token = send_through(named, writer)
    os.close(reader)
    os.close(writer)
    joins = "import sys, pyobjstore; pyobjstore.Store(sys.argv[1]).stats()"
    run_beside(named, joins, prefix=unshare("--pid", "--fork", "--mount-proc"))
    call_after(named, 7, 13, 19, 25)
    assert exists(token)


@beside_its_callers
def test_a_pipe_counts_as_open_while_a_member_cannot_be_looked_into(named):
    reader, writer = os.pipe()
    token = send_through(named, writer)
    call_after(named, 7, 13, 19, 25, prefix=["setpriv", "--bounding-set=-sys_ptrace"])
    assert exists(token)
    os.close(reader)
    os.close(writer)


def test_what_only_old_pickles_keep_leaves_memory_for_disk(named, tmp_path):
    held, shared_child, child_in_use = (named.put(pattern(MIB, seed)) for seed in range(3))
    user = named.put([child_in_use])
    parents = [named.put([named.put([shared_child]), child_in_use]) for _ in range(2)]
    pickles = pickle.dumps([named.put(pattern(8 * MIB)), parents, held, named.put(pattern(MIB), "named")])
    del shared_child, child_in_use, parents
    call_after(named, 45)
    assert spill_files(tmp_path) == []
    before = allocated_bytes(named)
    call_after(named, 65, 66, 67)
    assert sorted(file.stat().st_size // MIB for file in spill_files(tmp_path)) == [1, 8]
    assert allocated_bytes(named) < before - 8 * MIB
    alone, parents, *_ = pickle.loads(pickles)
    assert np.array_equal(alone.get(), pattern(8 * MIB))
    assert np.array_equal(parents[1].get()[0].get()[0].get(), pattern(MIB, 1))
    assert np.array_equal(user.get()[0].get(), pattern(MIB, 2))
