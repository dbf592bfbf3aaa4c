"""Memory for large data: shared segments, GPU allocations, and copies between them.

One rule gives G11: whatever may still touch some memory holds a reference to its `Region`, be that
an array, a frame awaiting its acknowledgement, a thread, a UCX request or the record of a peer's
use. Nothing is freed or reused by an explicit call, only when the last reference goes.
"""
