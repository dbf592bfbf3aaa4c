"""Seeing inside a running job, whatever state its processes are in.

A process is examined from its own machine, by the best of four means that still works:

    its loop turns                    its debug server thread has the loop write a report, in steps
    its loop is blocked               the debug server writes the report itself
    one of its threads keeps the GIL  its status table says what runs, and its memory says where
    it is stopped                     the same

Agents, which are never busy, examine their workers. All of it is msgpack, and none of it pickle.
"""
