"""Values that prove their own integrity: every word of an array follows from its first and its length."""

import numpy as np

_WORDS_MAX = 6 << 17
_RAMP = np.arange(_WORDS_MAX, dtype=np.uint64)


class WrongByteError(AssertionError):
    pass


def draw_length(random):
    """Words. Mostly small objects, then copied, mapped, and those that several threads write."""
    [limit] = random.choices([16, 2048, 32 << 10, 128 << 10, _WORDS_MAX], weights=[35, 35, 20, 9, 1])
    return random.randint(2, limit)


def make(seed, length):
    stride = (seed + (length << 40)) * 0x9E3779B97F4A7C15 % (1 << 64) | 1
    return _RAMP[:length] * np.uint64(stride) + np.uint64(seed)


def seed_of(array):
    """Requires that every byte is right."""
    seed = int(array[0])
    if not seed or not np.array_equal(array, make(seed, len(array))):
        raise WrongByteError(f"an array of {len(array)} words that starts with {seed:#x} has a wrong byte")
    return seed


def verify(ref):
    """Checks an array, or a parent and all that it contains, and returns the value."""
    value = ref.get()
    if isinstance(value, dict):
        seed_of(value["own"])
        for child, seed in value["children"]:
            if seed_of(array_in(verify(child))) != seed:
                raise WrongByteError("a Ref inside an object leads to another object than was put there")
    else:
        seed_of(value)
    return value


def array_in(value):
    return value["own"] if isinstance(value, dict) else value
