"""A user's module, whose global the script sets before it registers `rate`."""

RATE = 1


def rate():
    return RATE
