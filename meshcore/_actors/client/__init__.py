"""Following an outgoing request to its outcome."""
