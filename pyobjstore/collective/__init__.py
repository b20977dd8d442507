"""All-reduce, broadcast and barrier between the processes of one machine, over shared memory.

_group        Group: runs a collective, and turns a peer's failure into an error
_membership   how ranks find one another by name, and see who has gone
_calls        checks a call's arrays and describes them to the C in csrc/collective
_counter      a shared count with a limit, for processes that form no group
"""

from pyobjstore.collective._group import Group

__all__ = ["Group"]
