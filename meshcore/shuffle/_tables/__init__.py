"""`insert_table`'s rows, on their way out and back in. Only this needs Arrow and NumPy.

splitting, hashing    a table is cut into slices, and each is sorted by partition
survey                meanwhile the rank notes what its columns are like, to tell all others
agreement             from those notes, every rank works out the same schema for the rows
"""
