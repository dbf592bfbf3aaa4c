"""Getting a message to a peer's handler. Nothing here knows what a request means."""
