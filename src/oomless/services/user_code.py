"""Tell the user's own files from those of Python and its installed packages."""

import os
import sys
from functools import cache

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OOMLESS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_users(path: str) -> bool:
    if "/site-packages/" in path or "/dist-packages/" in path or path.startswith((_STANDARD_LIBRARY, _OOMLESS)):
        return False
    # `pip install --target` and cluster modules install under any name. The first entry is the script's folder.
    return not any(path.startswith(f"{folder}{os.sep}") and _holds_packages(folder) for folder in sys.path[1:])


@cache
def _holds_packages(folder: str) -> bool:
    return os.path.isdir(folder) and any(name.endswith(".dist-info") for name in os.listdir(folder))
