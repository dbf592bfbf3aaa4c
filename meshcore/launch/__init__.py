"""Launchers, which start the agents of a mesh."""

from meshcore._lowlevel import Local

__all__ = ["Local"]
