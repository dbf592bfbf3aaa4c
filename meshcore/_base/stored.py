"""Value types that users may keep in pickles, as in a checkpoint."""

from typing import Any

import attrs


class Stored:
    """A field that a pickle lacks gets its default. Give attrs `getstate_setstate=False`."""

    __slots__ = ()

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in self._fields()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for field in self._fields():
            object.__setattr__(self, field.name, state.get(field.name, field.default))

    def _fields(self) -> Any:
        return attrs.fields(type(self))  # type: ignore[arg-type]
