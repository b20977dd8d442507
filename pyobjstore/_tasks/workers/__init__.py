"""Worker processes for the Executor and the trial runner. Nothing here starts a thread.

    your process                    launcher (a clean interpreter)       worker (forked from it)
    Launcher.start() -- request --> forks, reaps, ends descendants  -->  target(channel, *args)
    Worker           <- pid, exit status --'                                |
    Worker.send() / .receive()  <------ one socket for each worker ------>  Channel.receive() / .send()

Example::

    def serve(channel):                     # any function: it is sent like a message
        for task in channel:                # ends when the parent dismisses the worker
            try:
                channel.send(task())
            except BaseException as error:
                channel.send(Failure(error))

    with Launcher(preload=["sklearn.svm"]) as launcher:
        worker = launcher.start(serve, env={"CUDA_VISIBLE_DEVICES": "1"}, threads=2)
        worker.send(task)
        selector.register(worker, selectors.EVENT_READ)    # readable: receive() will not wait
        reply = worker.receive()                           # or WorkerDiedError, after its last message

Launcher(preload=(), threads=1, learn_imports=False, ...)
    .start(target, *args, env=None, threads=None) -> Worker    returns at once, even during the preload
    .close()                                                   kills its workers and their descendants
Worker
    .pid  .exitcode  .fileno()  .send(message)  .receive()  .poll(timeout=0)
    .send_descriptors(list)    for Channel.receive_descriptors
    .dismiss()    asks it to exit, without waiting; receive() then raises, with .exitcode 0
    .close(timeout=5)    dismisses it, waits, then kills      .kill()    kills it and its descendants
    After WorkerDiedError, fileno() stays valid until close() or kill(): unregister it first.
Channel (in the worker; send is safe from any thread)
    .send(message)  .receive() (EOFError once dismissed)  .poll(timeout=0)  .has_unread()  iteration
Parcel.of(serialize(value))
    A message that is captured and not yet opened, for Channel.send_parcel and Worker.receive_parcel.
Failure(error)
    An exception that always survives the journey: .text is its traceback, .exception() rebuilds it.
limit_threads(count)
    Changes the BLAS, OpenMP and torch thread limits of the calling process.

A message is any value that `put` accepts, captured as it is at send. Large ones pass through the
store, and the receiver gets its own copy-on-write value. Refs travel as tokens while the sender
holds them, so no ticket is taken and a killed process strands nothing. A worker's send of a large
message, or of one with Refs, returns when the parent has received it. Any other send waits only
while the socket is full (about 200 KiB or 250 messages unread).

Workers are in sessions of their own, so the terminal's Ctrl-C does not reach them. They end, with
all their descendants, when the parent does. A launcher that was killed is replaced by the next start().
"""

from pyobjstore._tasks.workers._channel import INLINE_BYTES, Channel, Parcel, adopt_socket, socket_pair
from pyobjstore._tasks.workers._environment import default_threads, limit_threads, reseed
from pyobjstore._tasks.workers._failure import Failure, RemoteTraceback
from pyobjstore._tasks.workers._parent import Launcher, Worker

__all__ = [
    "INLINE_BYTES",
    "Channel",
    "Failure",
    "Launcher",
    "Parcel",
    "RemoteTraceback",
    "Worker",
    "adopt_socket",
    "default_threads",
    "limit_threads",
    "reseed",
    "socket_pair",
]
