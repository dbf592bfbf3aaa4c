"""Meshes of processes: starting them, supervising them and ending them."""
