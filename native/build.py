"""Write meshcore/_native/_ffi.py from the declarations: `python -m native.build`.

That file is committed, so installing needs no compiler and importing parses no C.
"""

import io
import pathlib

import cffi
from cffi.recompiler import make_py_source

DECLARATIONS = pathlib.Path(__file__).parent / "declarations"
OUTPUT = pathlib.Path(__file__).parent.parent / "meshcore/_native/_ffi.py"


def generate():
    ffi, source = cffi.FFI(), io.StringIO()
    for path in sorted(DECLARATIONS.glob("*.h")):
        ffi.cdef(path.read_text())
    make_py_source(ffi, "meshcore._native._ffi", source)
    return f"# Made by native/build.py.\n{source.getvalue()}"


if __name__ == "__main__":
    OUTPUT.write_text(generate())
