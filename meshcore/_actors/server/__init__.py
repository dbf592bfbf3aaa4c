"""Queueing, running and answering an incoming request."""
