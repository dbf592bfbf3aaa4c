"""The way from blocking code to an event loop: an actor's, or one of the portal's own."""
