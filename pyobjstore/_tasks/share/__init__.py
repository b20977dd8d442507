"""`share`: a function, with everything that it captures, stored once and passed around as a handle.

function.py   the wrapper        capture.py   what is stored        overlay.py   module globals at a call
                                 mentions.py  what code names
"""

from pyobjstore._tasks.share.capture import Captured, capture
from pyobjstore._tasks.share.function import SharedFunction, share

__all__ = ["Captured", "SharedFunction", "capture", "share"]
