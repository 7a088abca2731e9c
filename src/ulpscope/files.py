"""Writing a file whole or not at all."""

import os
from pathlib import Path

from ulpscope.errors import InputError


def write_whole(path: Path, text: str, what: str) -> None:
    """`what` names the file's kind in an error."""
    draft = Path(f"{path}.{os.getpid()}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InputError(f"can't write the {what} {path}: {error.strerror}") from None
    finally:
        if os.path.exists(draft):
            draft.unlink()
