"""The public surface, as docs/reference.md gives it. Running this module rewrites that."""

import functools
import importlib
import inspect
import re

import attrs

import meshcore.abc
from meshcore._base.blocking import Handle
from tests.support import ROOT

PAGE = ROOT / "docs/reference.md"
MODULES = ["", ".store", ".sync", ".graph", ".shuffle", ".weights", ".launch", ".testing", ".abc"]
GIVEN = {  # classes of which users get instances, and make none
    *("ActorMesh", "ProcMesh", "ValueMesh", "Node", "Loan", "ReceivePort", "SendPort", "Store"),
    *("StoreServer", "Barrier", "Batches", "Shard", "Plan", "Value", "Shuffle", "Simulation"),
    *("Run", "ShuffleStatistics", "ActorContext", "Spawner", "NodeStatistics"),
    *("CallStatistics", "ProcStatistics"),
    *("ActorPortal", "PortPair", "Stream", "Reply", "Block", "Runner"),
}
HEAD = """\
# Reference

This page has every public name, with its arguments and its docstring. The other pages explain how
they fit together, and the [glossary](glossary.md) has the terms. G1 to G11 are
[the guarantees](guarantees.md). Python's `help` gives the same text, and so does this:

```python
import inspect, meshcore

print(inspect.getdoc(meshcore.Actor).partition(".")[0])  # prints: The base of every actor class
```

Each class with methods to await also has `blocking` and `aio`, which [convert it](blocking.md).
`meshcore.blocking` has the blocking classes, by the same names.
"""


def signature(name, function):
    found = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty)
        for each in found.parameters.values()
        if each.name != "self"
    ]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    text = re.sub(r"<class '(\w+)'>", r"\1", text)
    text = re.sub(r"NOTHING|<function .*? at \w+>", "...", text)
    return "await " * inspect.iscoroutinefunction(function) + name + text


def prose(thing):
    """Its own docstring, with each entry of a section as an item of a list."""
    text = inspect.cleandoc(
        vars(thing).get("__doc__") or "" if inspect.isclass(thing) else thing.__doc__ or ""
    )
    return re.sub(
        r"(?m)^    (\S+): ", r"- `\1`: ", re.sub(r"(?m)^(\w+:)\n(?=    )", r"\1\n\n", text)
    )


def is_seam(cls, name):
    """Whether it is there for the runtime, and not for users."""
    return any(name in vars(base) for base in cls.__mro__ if base.__module__ == "meshcore.abc")


def members(cls):
    declared = inspect.get_annotations(cls).keys() - set(dir(cls))
    yield from ((name, "") for name in sorted(declared) if not name.startswith("_"))
    for name in sorted(name for name in dir(cls) if not name.startswith("_")):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        member = vars(owner)[name]
        if not owner.__module__.startswith("meshcore") or is_seam(cls, name) or owner is Handle:
            continue
        if inspect.isfunction(member):
            yield signature(name, member), prose(member)
        elif isinstance(member, property | functools.cached_property):
            yield name, prose(member)
        elif not attrs.has(cls) or cls.__name__ in GIVEN:
            yield name, ""


def functions_of(thing):
    """A function, or the methods and properties that users call on a class."""
    if inspect.isfunction(thing):
        yield thing
    for name in dir(thing) if inspect.isclass(thing) else ():
        is_for_users = not name.startswith("_") or name in ("__aenter__", "__getitem__", "__iter__")
        member = inspect.getattr_static(thing, name)
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        if is_for_users and inspect.isfunction(function) and not is_seam(thing, name):
            yield function


def return_type(function):
    annotation = function.__annotations__.get("return")
    namespace = inspect.unwrap(function).__globals__
    return eval(annotation, namespace) if isinstance(annotation, str) else annotation


def entry(name, thing):
    title = name
    if inspect.isclass(thing) and issubclass(thing, Exception):
        bases = [base.__name__ for base in thing.__bases__]
        bases = ["MeshError" if base == "CausedError" else base for base in bases]
        title = f"class {name}({', '.join(bases)})"
    elif not inspect.isclass(thing) or not (name in GIVEN or inspect.isabstract(thing)):
        title = signature(name, thing)
    parts = [f"### `{name}`", f"`{title}`" * (title != name), prose(thing)]
    for line, text in members(thing) if inspect.isclass(thing) else ():
        parts.append(
            f"- `{line}`" + "".join(f"\n  {each}".rstrip(" ") for each in text.splitlines())
        )
    return "\n\n".join(filter(None, parts))


def render():
    parts, seen = [HEAD.rstrip()], set()
    for module in (importlib.import_module(f"meshcore{suffix}") for suffix in MODULES):
        things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        parts.append(f"## `{module.__name__}`")
        if module is meshcore.abc:
            parts.append(module.__doc__.strip())
        if again := [f"`{name}`" for name, it in things.items() if it in seen]:
            parts.append(f"It has {' and '.join(again)} too.")
        fresh = {
            name: it for name, it in things.items() if not (it in seen or inspect.ismodule(it))
        }
        parts += [entry(name, it) for name, it in fresh.items()]
        seen.update(things.values())
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
