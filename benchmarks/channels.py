"""One-way channels for arrays of uint64. Each is made before a fork; then one process opens each end."""

import atexit
import ctypes
import multiprocessing
import shutil
import tempfile
import uuid
from pathlib import Path

import numpy as np


class StoreQueue:
    def __init__(self, depth, nbytes):
        import pyobjstore

        self._queue = pyobjstore.Queue(depth)

    def sender(self):
        return self._queue.put

    def receiver(self):
        return self._queue.get


class MultiprocessingQueue(StoreQueue):
    def __init__(self, depth, nbytes):
        self._queue = multiprocessing.get_context("fork").Queue(depth)


class Zmq:
    """Raw bytes over ipc. It sends without a copy where pyzmq finds that worthwhile."""

    def __init__(self, depth, nbytes):
        self._address = f"ipc://@bench-{uuid.uuid4().hex}"
        self._depth, self._copies = depth, nbytes < 65536

    def _socket(self, kind):
        import zmq

        socket = zmq.Context.instance().socket(getattr(zmq, kind))
        socket.hwm = self._depth
        return socket

    def sender(self):
        socket = self._socket("PUSH")
        socket.connect(self._address)
        return socket.send if self._copies else lambda array: socket.send(array, copy=False)

    def receiver(self):
        socket, copies = self._socket("PULL"), self._copies
        socket.bind(self._address)
        return lambda: np.frombuffer(socket.recv(copy=copies), np.uint64)


class Iceoryx:
    """Raw bytes, read in place and valid until the next receive. The reader sleeps on an event."""

    def __init__(self, depth, nbytes):
        self._name, self._depth, self._nbytes = f"bench{uuid.uuid4().hex[:8]}", depth, nbytes
        self._folder = tempfile.mkdtemp()
        atexit.register(self._remove_files)

    def _remove_files(self):
        shutil.rmtree(self._folder)
        for path in Path("/dev/shm").glob(f"{self._name}*"):
            path.unlink(missing_ok=True)

    def _services(self):
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        config = iox.config.default()
        config.global_cfg.root_path = iox.Path.new(self._folder)
        config.global_cfg.prefix = iox.FileName.new(self._name)
        node = iox.NodeBuilder.new().config(config).create(iox.ServiceType.Ipc)
        name = iox.ServiceName.new(self._name)
        data = (
            node.service_builder(name)
            .publish_subscribe(iox.Slice[ctypes.c_uint8])
            .enable_safe_overflow(False)
            .max_subscribers(1)
            .history_size(0)
            .subscriber_max_buffer_size(self._depth)
            .open_or_create()
        )
        return data, node.service_builder(name).event().open_or_create()

    def sender(self):
        data, event = self._services()
        nbytes, notifier = self._nbytes, event.notifier_builder().create()
        publisher = data.publisher_builder().initial_max_slice_len(nbytes).create()
        addresses = {}

        def send(array):
            if (address := addresses.get(id(array))) is None:
                address = addresses[id(array)] = array.ctypes.data
            sample = publisher.loan_slice_uninit(nbytes)
            ctypes.memmove(sample.payload_ptr, address, nbytes)
            sample.assume_init().send()
            notifier.notify()

        return send

    def receiver(self):
        data, event = self._services()
        subscriber, listener = data.subscriber_builder().create(), event.listener_builder().create()
        memory, sample = ctypes.c_uint8 * self._nbytes, None

        def receive():
            nonlocal sample
            sample = None
            while (sample := subscriber.receive()) is None:
                listener.blocking_wait()
            return np.frombuffer(memory.from_address(sample.payload_ptr), np.uint64)

        return receive
