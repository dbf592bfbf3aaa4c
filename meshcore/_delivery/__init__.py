"""Ordered, acknowledged delivery of opaque messages between nodes."""
