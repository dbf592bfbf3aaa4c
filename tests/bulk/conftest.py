import attrs
import pytest

import meshcore
from meshcore.launch import Local


@attrs.frozen
class Path:
    """One way for large data to travel, and the key that it is counted under."""

    key: str
    bulk: str = "auto"
    apart: bool = False
    transports: str | None = None

    def open(self, size=1, config=None, **options):
        config = attrs.evolve(
            config or meshcore.Config(), bulk=self.bulk, encrypt=not self.transports
        )
        if self.apart:  # it takes two hosts for the owner to be on another
            size = max(size, 2)
            options["launcher"] = Local(size)
        return meshcore.open_procs(size, config=config, **options)


PATHS = {
    "shm": Path("shm"),
    "link": Path("link", "link"),
    "link between hosts": Path("link", apart=True),
    "ucx over tcp": Path("ucx", "ucx", transports="tcp,self"),
    "ucx over shared memory": Path("ucx", "ucx"),
}


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    path = PATHS[request.param]
    if path.transports:
        monkeypatch.setenv("UCX_TLS", path.transports)
    return path
