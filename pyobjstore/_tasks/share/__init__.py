"""`share`: a function, with everything that it captures, stored once and passed around as a handle.

function.py   the wrapper           search.py       which variables of the user's modules its code reads
capture.py    what is stored        initializer.py  which of them a worker's initializer sets
captured.py   what a call does with them
"""

from pyobjstore._tasks.share.function import SharedFunction, share

__all__ = ["SharedFunction", "share"]
