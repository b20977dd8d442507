"""A process pool whose large arguments and results pass through the store.

    caller's thread                                                    worker process
    Executor.submit
      _arguments.py  captures the call
      _chunks.py     groups map's calls
      _backlog.py    writes it to the queue  ------ _queue.py ------>  _task.py takes it, and runs it
    Future.result    reads its own reply     <----- _queue.py -------  a small result of built-in types
                       if the pool is idle                                  |
    manager thread                                                          |
      _manager.py    reads all other replies <-- the worker's channel --  any other result, or a Failure
                     starts and buries workers

All workers take from one queue, so no task waits while a worker is idle. A task starts when a worker claims
its permit. Until then it can be cancelled, and no crash affects it.
"""

from pyobjstore._tasks.executor._executor import Executor

__all__ = ["Executor"]
