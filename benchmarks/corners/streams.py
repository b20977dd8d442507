"""From one process to another: queues, names that change, and Refs in multiprocessing's messages."""

import contextlib
import multiprocessing

import pyobjstore
from benchmarks.corners.case import MEDIUM, SMALL, case
from benchmarks.measure import random_array, read_each_page

SPAWN = multiprocessing.get_context("spawn")


@contextlib.contextmanager
def partner(function, *args):
    process = SPAWN.Process(target=function, args=args)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def answer_each(requests, replies):
    while True:
        replies.put(requests.get())


@contextlib.contextmanager
def echo_through(queue_class):
    requests, replies = queue_class(), queue_class()

    def echo(value):
        requests.put(value)
        return replies.get()

    with partner(answer_each, requests, replies):
        yield echo


def echo_case(name, make, *sizes):
    @case("Streams", f"Queue, there and back: {name}", *sizes, peer="multiprocessing")
    def there_and_back(size):
        value = make(size)
        with echo_through(pyobjstore.Queue) as ours, echo_through(SPAWN.Queue) as theirs:
            yield lambda: ours(value), lambda: theirs(value)


echo_case("an array of {} B", random_array, SMALL, MEDIUM, 2_300_003)
echo_case(
    "a dict of three arrays of {} B", lambda size: {n: random_array(size) for n in "abc"}, SMALL, MEDIUM
)
echo_case("a list of {} strings", lambda size: [f"path/{index}" for index in range(size)], 7, 7_001)
echo_case("a list of {} Refs", lambda size: [pyobjstore.put(index) for index in range(size)], 3, 301)


@case("Streams", "Queue: make one, fill it with {} numbers and drain it", 3, 3_001, peer="multiprocessing")
def backlog(size):
    def fill_and_drain(queue):
        for number in range(size):
            queue.put(number)
        assert [queue.get() for _ in range(size)][-1] == size - 1

    yield lambda: fill_and_drain(pyobjstore.Queue()), lambda: fill_and_drain(SPAWN.Queue())


def follow(seen, readings):
    while True:
        seen = pyobjstore.find("weights", timeout=None, after=seen)
        readings.put(read_each_page(seen.get()))


@case("Streams", "publish {} B under a name, until a waiting process has read it", SMALL, 2_300_003)
def publish(size):
    array, readings = random_array(size), pyobjstore.Queue()
    with partner(follow, pyobjstore.put(None, "weights"), readings):
        yield lambda: (pyobjstore.put(array, "weights", replace=True, version="v2"), readings.get())
    pyobjstore.delete("weights")
