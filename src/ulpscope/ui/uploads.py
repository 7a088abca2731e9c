"""Keeping uploads off the disk."""

import sys

from starlette.formparsers import MultiPartParser


def keep_in_memory() -> None:
    """Streamlit's web server would pass any upload over 1 MB through a temporary file.

    It has no setting for that, and visitors are promised that their data is never written to
    disk. Streamlit still refuses an upload that is over its own limit.
    """
    MultiPartParser.spool_max_size = sys.maxsize
