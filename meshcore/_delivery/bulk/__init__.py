"""Large data, which travels beside the message that it belongs to.

The message takes its place in the session at once, so order holds (G3). Its body is a `Manifest`,
which names the blocks of memory that hold its parts. The receiver maps each block if it can, and
otherwise is sent its bytes, by the link or by UCX. Only then does the message count as arrived.
"""
