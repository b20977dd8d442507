"""Turns any Python value into one frame, and back, without copying its large buffers.

    value -> pickler.py -> builder.py -> serialized.py -> store -> reader.py -> value
                 |
                 +- for_numpy.py; for_torch.py and the others once a value of their library is met

Stored pickles name the functions that rebuild values, so those names are part of the format
(docs/formats/values.md).
"""

from pyobjstore._codecs.pickler import Pickler, register_type
from pyobjstore._codecs.reader import describe, deserialize
from pyobjstore._codecs.serialized import Serialized, serialize

__all__ = ["Pickler", "Serialized", "describe", "deserialize", "register_type", "serialize"]
