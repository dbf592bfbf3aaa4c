"""Spawning, restarting and stopping a block's actors."""
