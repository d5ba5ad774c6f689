"""Sizes and names as people read them."""


def format_bytes(count: float) -> str:
    for unit in "B", "kB", "MB", "GB":
        if count < 999.5 or unit == "GB":
            break
        count /= 1000
    return f"{count:.3g} {unit}" if count < 999.5 else f"{count:.0f} {unit}"


def printable(text: str) -> str:
    """Text from a file or a client must not be able to move the cursor or start a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
