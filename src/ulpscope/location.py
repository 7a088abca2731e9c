"""Where app.py, pages/ and .streamlit/ are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

# A wheel carries its own copy. In a clone, the package is src/ulpscope.
APP_FOLDER = _PACKAGE / "_app" if (_PACKAGE / "_app").is_dir() else _PACKAGE.parents[1]
