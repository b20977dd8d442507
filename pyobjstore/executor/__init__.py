"""A process pool whose large arguments and results pass through the store.

    caller's thread                    manager thread                      worker process
    Executor.submit                    _manager.py                         _task.py
      _arguments.py: capture   --->    queue -> an idle worker     --->    load the call, run it
      the call, wait for room          Future.set_result           <---    the result, or a Failure

A worker has one task at a time, so a crash fails only that task and every other can be cancelled.
"""

from pyobjstore.executor._executor import Executor

__all__ = ["Executor"]
