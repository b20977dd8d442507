"""Loads csrc/handle/, which handle.pyi describes, in this module's place.

It is compiled into the same library as the core, so that it shares one copy of the core's state with cffi and
with ops. Python finds only one module in a library by itself.
"""

import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec

from pyobjstore._system.binding import LIBRARY_PATH

_loader = ExtensionFileLoader(__name__, LIBRARY_PATH)
sys.modules[__name__] = _loader.create_module(ModuleSpec(__name__, _loader, origin=LIBRARY_PATH))
sys.modules[__name__].__spec__ = __spec__
