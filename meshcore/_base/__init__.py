"""What every layer shares: errors, settings, addresses, shapes, and the life of a block."""
