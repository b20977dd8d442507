"""What the tests of values have in common."""

import numpy as np

import pyobjstore

# Above the size up to which a get copies the whole object.
LARGE = 1 << 20


def round_trip(value, **options):
    return pyobjstore.get(pyobjstore.put(value), **options)


def store_mapping_of(address):
    """The line of /proc/self/maps for the mapping of a store that holds `address`, or None."""
    with open("/proc/self/maps", errors="replace") as maps:
        for line in maps:
            start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
            if start <= address < end:
                return line if "memfd:" in line else None
    return None


def is_shared(buffer):
    """Whether a numpy array, torch tensor, Arrow buffer or memoryview lies in the store."""
    if hasattr(buffer, "data_ptr"):
        return bool(store_mapping_of(buffer.data_ptr()))
    if hasattr(buffer, "address"):
        return bool(store_mapping_of(buffer.address))
    return bool(store_mapping_of(np.asarray(buffer).ctypes.data))


def copied_share(value):
    """The share of a value's bytes that a get copies."""
    report = pyobjstore.explain(value)
    return report.copied_bytes / (report.copied_bytes + report.shared_bytes)
