"""Lending arrays to other processes, with no copy where that can be."""
