"""Paths as users write them."""

import os

from meshcore._base.errors import InvalidValue


def absolute(path: "str | os.PathLike[str]") -> str:
    """`~` is a home folder or an error, and never a folder of that name."""
    if (expanded := os.path.expanduser(path)).partition("/")[0] == "~":
        raise InvalidValue(f"{expanded!r} needs a home folder, and HOME is not set")
    return os.path.abspath(expanded)
