"""One actor's life in its process."""
