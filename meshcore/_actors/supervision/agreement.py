"""Keeping the ranks of each mesh on the same values of the script's globals.

Actors in one process share those globals. So a later spawn on some of a mesh's processes, or a
function sent to them, could leave its ranks with different values. Whenever one of them is sent a
new value of a binding that the mesh uses, all of them are, and so is any that is restarted.
"""

from collections.abc import Iterable

from meshcore._codec.script.definitions import Definition
from meshcore._codec.script.scopes import Version


class Agreement:
    """The newest version of each binding that one mesh uses."""

    def __init__(self, definitions: Iterable[Definition]) -> None:
        self._versions: dict[tuple[str, str], Version] = {}
        self._updates: dict[tuple[str, str], Definition] = {}
        for definition in definitions:
            self._take(definition)
        self._updates.clear()  # those are in the `ChildSpec`

    @property
    def updates(self) -> list[Definition]:
        return list(dict.fromkeys(self._updates.values()))

    def is_changed_by(self, definition: Definition) -> bool:
        return any(
            entry.version > self._versions.get((entry.token, entry.name), entry.version)
            for entry in definition.snapshot.entries
        )

    def update(self, definition: Definition) -> None:
        for each in [*definition.needs, definition]:
            self._take(each)

    def _take(self, definition: Definition) -> None:
        for key in definition.snapshot.unassigned:
            self._versions.setdefault(key, ())
        for entry in definition.snapshot.entries:
            key = entry.token, entry.name
            if entry.version > self._versions.get(key, ()):
                self._versions[key], self._updates[key] = entry.version, definition
