"""Users' keys and names as text that is safe to print, and short enough to show."""


def printable(text: str) -> str:
    r"""The text on one line, with nothing in it that a terminal would obey.

    >>> print(printable("red\x1b[31m\n"))
    red\x1b[31m\n
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, width: int) -> str:
    """Cut in the middle, because a key's end says as much as its start.

    >>> shortened("model/layers/12/attention/entropy", 20)
    'model/l...on/entropy'
    """
    if len(text) <= width:
        return text
    return f"{text[: max(width - width // 2 - 3, 0)]}...{text[len(text) - width // 2 :]}"
