"""Users' text, such as names and configs, made safe for a terminal."""


def printable(value: object) -> str:
    """Text that cannot move the cursor or change the terminal's state. Line breaks are escaped too."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
