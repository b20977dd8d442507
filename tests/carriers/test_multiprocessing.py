"""Where clocks cannot be put forward, the programs here wait for many seconds. So they run at once."""

import multiprocessing
import os
import pickle
import socket
import subprocess
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.reduction import ForkingPickler

import pytest

from pyobjstore._carriers import descriptors
from tests.carriers.programs import ROOT
from tests.support import start_script

ABANDON = """
    import sys
    if sys.argv[1] == "spawn":  # either library may be imported first
        import pyobjstore
    import contextlib, multiprocessing, os, time
    from concurrent.futures import ProcessPoolExecutor, wait
    from tests.carriers.programs import *

    def put_handles(queue):
        queue.put(handles())

    def hold_without_reading(connection, go, done):
        go.wait()
        done.put(use(connection.recv()))

    def slow(*_):
        time.sleep(60)

    class KillsItsLoader:
        def __reduce__(self):
            return os._exit, (1,)

    def abandon(context):
        for duplex in (False, True):
            reader, writer = context.Pipe(duplex)
            writer.send(handles())
        writer.close()
        with contextlib.suppress(BrokenPipeError):
            reader.send(handles())
        for queue in (context.SimpleQueue(), context.Queue(), context.JoinableQueue()):
            queue.put(handles())

        process = context.Process(target=int)
        process.cargo = KillsItsLoader(), handles()
        process.start()
        process.join()

        with ProcessPoolExecutor(1, context) as executor:
            wait([executor.submit(os._exit, 1), executor.submit(slow, handles())])

    if __name__ == "__main__":
        context = multiprocessing.get_context(sys.argv[1])

        # Pickles that can still be delivered. No sender is left, and one reader is another process.
        go, done = context.Event(), context.SimpleQueue()
        theirs, ours = context.Pipe()
        reader = context.Process(target=hold_without_reading, args=(theirs, go, done), daemon=True)
        reader.start()
        ours.send(handles())
        ours.close(), theirs.close()
        queue = context.Queue()
        sender = context.Process(target=put_handles, args=(queue,))
        sender.start(), sender.join()
        in_use = context.Queue()  # its thread stays, and must not keep the last message
        in_use.put(handles())
        assert use(in_use.get())
        time.sleep(0.1)
        deliverable = pyobjstore.stats().objects
        assert pyobjstore.stats().unloaded_pickles == 2 * len(handles())

        abandon(context)
        with context.Pool(1) as pool:  # the variable outlives the block
            assert pool.apply(make).get() == "made"
            # Its thread is busy in the callback, so results pile up in the pipe.
            pool.apply_async(int, callback=lambda _: time.sleep(1))
            for _ in range(30):
                pool.apply_async(make)
            time.sleep(0.5)
        assert pyobjstore.stats().objects > deliverable
        gc.collect()
        skip_half_a_minute()
        wait_for_objects(deliverable)

        go.set()
        assert done.get() and use(queue.get())
        reader.join()
        wait_for_objects(0)
"""

LEAVE_A_DATALOADER = """
    from torch.utils.data import DataLoader
    from tests.carriers.programs import *

    if __name__ == "__main__":
        for method in ("fork", "spawn"):
            for ref in DataLoader(range(99), num_workers=1, collate_fn=make, multiprocessing_context=method):
                assert ref.get() == [0]
                while pyobjstore.stats().objects < 3:
                    time.sleep(0.01)
                break
        del ref
        gc.collect()
        skip_half_a_minute()
        wait_for_objects(0)
"""


def run_together(code, *arguments):
    options = {"env": {"PYTHONPATH": ROOT}, "stderr": subprocess.STDOUT}
    programs = [start_script(code, argument, **options) for argument in arguments]
    try:
        outputs = [program.communicate(timeout=120)[0] for program in programs]
    finally:
        for program in programs:
            program.kill()
    assert [program.returncode for program in programs] == [0] * len(programs), "\n".join(outputs)


def test_objects_live_while_their_pipe_can_deliver_them_and_no_longer():
    run_together(ABANDON, "fork", "spawn", "forkserver")


@pytest.mark.integration
def test_a_dataloader_left_by_break_leaves_nothing():
    pytest.importorskip("torch")
    run_together(LEAVE_A_DATALOADER, "")


def test_a_pickle_with_no_known_pipe_has_a_plain_ticket(store):
    pickled = ForkingPickler.dumps(store.put("kept"))
    assert pickle.loads(pickled).get() == "kept"
    assert store.stats().objects == 0


@pytest.mark.parametrize("duplex", [False, True])
def test_a_ticket_is_tied_to_the_end_that_reads(duplex):
    reader, writer = multiprocessing.Pipe(duplex)
    assert descriptors.receiving_end(writer.fileno()) == os.fstat(reader.fileno()).st_ino


def test_a_ticket_is_tied_to_its_own_end_once_the_other_is_closed():
    writer = multiprocessing.Pipe()[0]
    assert descriptors.receiving_end(writer.fileno()) == os.fstat(writer.fileno()).st_ino


def test_no_ticket_is_tied_to_what_a_process_out_of_sight_could_read(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with Connection(os.open(tmp_path / "fifo", os.O_RDWR)) as fifo:
        assert descriptors.receiving_end(fifo.fileno()) == 0
    for address in (("127.0.0.1", 0), f"\0pyobjstore-test-{os.getpid()}"):
        with Listener(address) as listener, Client(listener.address) as client, listener.accept() as server:
            assert (
                descriptors.receiving_end(client.fileno()) == descriptors.receiving_end(server.fileno()) == 0
            )


def test_a_new_server_at_an_old_address_is_found_anew():
    port = 0
    for _ in range(2):
        with socket.create_server(("127.0.0.1", port)) as server:
            port = server.getsockname()[1]
            assert descriptors.tcp_server("127.0.0.1", port) == os.fstat(server.fileno()).st_ino
    assert descriptors.tcp_server("127.0.0.1", port) == 0
