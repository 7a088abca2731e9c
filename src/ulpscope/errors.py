"""The one error that users are meant to see."""


class InputError(ValueError):
    """Bad input. The message is one plain-text line that names the cause."""


def one_line(error: BaseException) -> str:
    """Another's error, to quote in such a message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
