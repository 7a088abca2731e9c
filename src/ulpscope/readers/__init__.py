"""Users' files and printouts, read as data only. Bad bytes raise `InputError`."""

from ulpscope.readers.contents import Contents, open_bytes, open_path

__all__ = ["Contents", "open_bytes", "open_path"]
