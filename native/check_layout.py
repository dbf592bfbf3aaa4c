"""Compare declarations with the real headers, by having a C compiler assert that they agree.

cffi's ABI mode takes the declarations on trust, and a wrong one corrupts memory in silence.
"""

import re
import subprocess

import cffi

PREFIXES = {
    "ucp_context_attr_t",
    "ucp_ep_params_t",
    "ucp_mem_map_params_t",
    "ucp_params_t",
    "ucp_request_param_t",
    "ucp_worker_params_t",
}


def assertions(declarations):
    """C that compiles only if every constant, size, offset and prototype is right."""
    ffi = cffi.FFI()
    ffi.cdef(declarations)
    claims = [
        f"{name} == {value}" for name, value in re.findall(r"#define (\w+) (\S+)", declarations)
    ]
    for name in ffi.list_types()[0]:
        ctype = ffi.typeof(name)
        if ctype.kind == "struct" and ctype.fields is None:
            continue  # opaque
        claims.append(f"sizeof({name}) {'>=' if name in PREFIXES else '=='} {ffi.sizeof(name)}")
        for field, place in ctype.fields if ctype.kind == "struct" else ():
            claims.append(f"offsetof({name}, {field}) == {place.offset}")
            claims.append(f"sizeof((({name} *)0)->{field}) == {ffi.sizeof(place.type)}")
    lines = [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    for prototype, function in re.findall(r"(?m)^(\w[\w *]*?(\w+)\(.*\);)$", declarations):
        # Naming it fails unless the header has it, and declaring it again unless they agree.
        lines += [f"void *has_{function} = {function};", prototype]
    return "\n".join(lines)


def disagreements(declarations, header, include):
    """What the compiler says is wrong, which is nothing if all is well."""
    includes = "".join(f"#include <{each}>\n" for each in ("stddef.h", "stdio.h", header))
    source = f"#define _GNU_SOURCE\n{includes}{assertions(declarations)}\n"
    command = ["cc", "-fsyntax-only", "-w", f"-I{include}", "-x", "c", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    return done.stderr if done.returncode else ""
