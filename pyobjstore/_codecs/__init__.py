"""Turns any Python value into one frame, and back, without copying its large buffers.

    value -> pickler.py -> builder.py -> serialized.py -> store -> reader.py -> value
                 |
                 +- for_numpy.py; for_torch.py and the others once a value of their library is met

Stored pickles name the functions that rebuild values, so those names are part of the format
(docs/formats/values.md).
"""
