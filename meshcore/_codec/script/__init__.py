"""Code that cannot travel by name: that of a script, a notebook, a REPL or a function.

Such code is a set of *bindings*: the globals of a module, and the attributes of a class. A process
that is sent some of them builds one replica of that module or class, whichever message brought
them, and the script's replica is the worker's own `__main__`.

    scopes       a module or class, and the version of each binding that this process has
    functions    a function as its code, its closure and the names of the globals that it uses
    classes      a class as an empty one with the same layout, to which its attributes are bound
    statements   the `class` statement, for a class that only running it again can make
    bindings     finding all that some code needs, and which of those have changed
    snapshots    those bindings, in one pickle
    definitions  a node's snapshots, and how long each lives
    reloading    code that does travel by name, from modules that the owner has reloaded
"""
