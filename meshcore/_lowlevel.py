"""All that the libraries built on the core may use, besides the public names."""

from meshcore._procs.launcher import Local

__all__ = ["Local"]
