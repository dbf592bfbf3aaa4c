"""The launcher for Kubernetes: one indexed Job, whose pods connect to their owner."""

from meshcore.launch._kubernetes.launcher import Kubernetes

__all__ = ["Kubernetes"]
