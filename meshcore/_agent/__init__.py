"""The agent, which starts and watches the workers of one host. It never unpickles."""
