"""meshcore runs on Linux, and imports anywhere: pytest loads its plugin in every run.

So nothing that another system lacks may be used at import, except by way of this module.
"""

import os
import sys
from collections.abc import Callable

from meshcore._base.errors import UsageError

__all__ = ["fcntl", "register_at_fork", "require_linux", "resource", "termios"]

if sys.platform == "win32":
    fcntl = resource = termios = None

    def register_at_fork(**hooks: Callable[[], object]) -> None:
        pass

else:
    import fcntl
    import resource
    import termios

    register_at_fork = os.register_at_fork


def require_linux() -> None:
    if sys.platform != "linux":
        name = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)
        raise UsageError(
            f"meshcore runs only on Linux, and this is {name}; use a container or a virtual machine"
        )
