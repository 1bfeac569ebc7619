"""Text on its way to a terminal."""

import re


def printable(text: str) -> str:
    """Without the control characters by which a remote text could drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
