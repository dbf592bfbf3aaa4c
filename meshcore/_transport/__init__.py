"""Authenticated links, and dialling under a deadline."""
