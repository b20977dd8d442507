"""multiprocessing's pipes cannot be stored. Tasks and trials can be sent them: see _tasks/sending.py."""

from __future__ import annotations

import pickle
import sys
from typing import Any

from pyobjstore._codecs.builder import FrameBuilder, Reducer


def find_reducer(cls: type) -> Reducer | None:
    connections = sys.modules.get("multiprocessing.connection")
    return _refuse if connections and issubclass(cls, connections.Connection) else None


def _refuse(_builder: FrameBuilder, _connection: Any) -> Any:
    # pickle would write its number, which in the reader means some other file.
    raise pickle.PicklingError("the end of a pipe cannot be stored, only passed to a task or trial")
