"""What users are told of where their processes are, and the environment that those get."""

import os
from collections.abc import Callable, Mapping
from signal import Signals
from typing import TypeAlias

import attrs

from meshcore._base.errors import InvalidType, InvalidValue
from meshcore._base.stored import Stored


@attrs.frozen(getstate_setstate=False)
class Placement(Stored):
    """What a function given as `env=` knows of one process.

    `rendezvous` is a free "host:port" on rank 0's host, new at each start of the whole mesh.
    `gpus` has the names of those that `gpus=` has given it, as in its CUDA_VISIBLE_DEVICES.

    In a pool, the mesh is one `replica`, and `slot` tells apart the processes of all the replicas
    on this host. It is the lowest number that was free. Elsewhere both are `None`.
    """

    rank: int
    coords: dict[str, int]
    size: int
    host: str
    local_rank: int
    local_size: int
    rendezvous: str
    replica: int | None = None
    slot: int | None = None
    gpus: tuple[str, ...] = ()


@attrs.frozen(getstate_setstate=False)
class Notice(Stored):
    """A scheduler's warning to one host, as `on_notice=` is given it.

    `ranks` has what the block has there: its processes' ranks, the places of a pool's replicas, or
    that host's place in a `HostMesh`, where a spare has none.
    """

    host: str
    signal: Signals
    ranks: tuple[int, ...]


Variables: TypeAlias = Mapping[str, "str | int | os.PathLike[str]"]
Env: TypeAlias = Variables | Callable[[Placement], Variables] | None


def encode_variables(variables: object) -> dict[bytes, bytes]:
    if not isinstance(variables, Mapping):
        raise InvalidType(f"env must be a mapping, or a function that gives one, not {variables!r}")
    encoded = {}
    for name, value in variables.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise InvalidValue(f"{name!r} cannot be the name of an environment variable")
        if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
            raise InvalidType(f"env[{name!r}] must be a string, not a {type(value).__name__}")
        text = os.fsencode(str(value) if isinstance(value, int) else value)
        if b"\0" in text:
            raise InvalidValue(f"env[{name!r}] has a NUL character in it")
        encoded[os.fsencode(name)] = text
    return encoded
