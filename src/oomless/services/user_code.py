"""Tell the user's own files from those of Python and its installed packages."""

import os

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OOMLESS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_users(path: str) -> bool:
    installed = "/site-packages/" in path or "/dist-packages/" in path
    return not installed and not path.startswith((_STANDARD_LIBRARY, _OOMLESS, "<frozen"))
