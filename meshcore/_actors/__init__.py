"""Mailboxes, handlers, handles, ports and the node."""
