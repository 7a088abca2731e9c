"""Stored formats: strict JSON out, checked and versioned JSON in, and files written whole."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from ulpscope.errors import InputError

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**40)]


def of_length(count: int) -> msgspec.Meta:
    """For a stored list, as in `Annotated[list[float], of_length(3)]`."""
    return msgspec.Meta(min_length=count, max_length=count)


@dataclass(frozen=True)
class StoredFormat:
    """A kind of JSON file. Each file names its format and its version."""

    noun: str  # as in "the report is damaged"
    version: int
    made_by: str
    max_bytes: int = 20_000_000

    @property
    def header(self) -> dict[str, Any]:
        return {"format": f"ulpscope-{self.noun}", "version": self.version}

    def parse(self, data: bytes, kind: type[T], *, strict: bool = True) -> T:
        """The file as a `kind`. If not `strict`, a number may be written as text, like "inf"."""
        if len(data) > self.max_bytes:
            limit = f"{self.max_bytes // 10**6} MB"
            raise InputError(f"the {self.noun} is larger than the limit of {limit}")
        try:
            # JSON can spell half a surrogate pair, which no page or terminal could then show.
            document = json.loads(
                json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace")
            )
        except (ValueError, RecursionError):
            raise self.damaged("it is cut short, or is not valid JSON") from None
        if not isinstance(document, dict) or document.get("format") != self.header["format"]:
            raise InputError(f"this is not a {self.noun}: make one with {self.made_by}")
        if (version := self.convert(document, _Versioned).version) > self.version:
            raise InputError(
                f"the {self.noun} has format version {version}, and this ulpscope reads up to "
                f"version {self.version}: upgrade ulpscope"
            )
        return self.convert(document, kind, strict=strict)

    def convert(self, data: object, kind: type[T], where: str = "", *, strict: bool = True) -> T:
        """Part of such a file as a `kind`. `where` names that part in an error."""
        try:
            return msgspec.convert(data, kind, strict=strict)
        except msgspec.ValidationError as error:
            raise self.damaged(f"{where}{': ' * bool(where)}{str(error)[:200]}") from None

    def damaged(self, cause: str) -> InputError:
        return InputError(f"the {self.noun} is damaged: {cause}")


class _Versioned(msgspec.Struct):
    version: Positive


def json_data(value: Any) -> Any:
    """As strict JSON data. JSON has no NaN or infinity, so those become "nan", "inf", "-inf"."""
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): json_data(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [json_data(each) for each in value]
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number or value is None else str(value)


def to_json(document: Mapping[str, Any]) -> str:
    return json.dumps(json_data(document), indent=2, allow_nan=False) + "\n"


def write_whole(path: Path, content: str | bytes, what: str) -> None:
    """Write the file whole or not at all. `what` names the file's kind in an error."""
    draft = Path(f"{path}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InputError(f"can't write the {what} {path}: {error.strerror}") from None
    finally:
        if os.path.exists(draft):
            draft.unlink()
