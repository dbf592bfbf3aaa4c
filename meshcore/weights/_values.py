"""The user's dictionary, as a list of plain arrays that are each one box of one key."""

import numbers
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import attrs
import msgspec

from meshcore._base.errors import InvalidType, InvalidValue
from meshcore._lowlevel import is_dtensor, unwrap
from meshcore._memory.kinds import Kind, Shape
from meshcore._memory.libraries import BYTES, kind_of
from meshcore.weights._boxes import Box
from meshcore.weights._dtensors import boxes_of
from meshcore.weights._dtypes import is_number
from meshcore.weights._layouts import Shard

_MAX_DEPTH = 32


def _as_shape(lengths: Iterable[int]) -> Shape:
    try:
        return tuple(map(operator.index, lengths))
    except TypeError:
        raise InvalidType(
            f"a Region's offset and shape each have a whole number a dimension, not {lengths!r:.80}"
        ) from None


@attrs.frozen(eq=False)
class Region:
    """Says that `array` is the box at `offset` of a whole that has `shape`."""

    array: Any
    offset: Shape = attrs.field(converter=_as_shape)
    shape: Shape = attrs.field(converter=_as_shape)

    def __attrs_post_init__(self) -> None:
        if is_dtensor(self.array) or not hasattr(self.array, "shape"):
            raise InvalidType(f"a Region is of a plain array, not a {type(self.array).__name__}")
        own = tuple(self.array.shape)
        has_its_dimensions = len(own) == len(self.offset) == len(self.shape)
        edges = zip(self.offset, own, self.shape, strict=False)
        if not (has_its_dimensions and all(0 <= at <= whole - n for at, n, whole in edges)):
            raise InvalidValue(
                f"an array of shape {own} at the offset {self.offset} does not lie within a whole "
                f"of shape {self.shape}"
            )


class Local(msgspec.Struct, frozen=True):
    """One of this rank's arrays. An empty one only says what shape its key has."""

    shard: Shard
    kind: Kind
    array: Any
    origin: Any  # the user's value that it is a view of
    is_number: bool = False  # a setting, such as a learning rate, which `dtype=` leaves alone

    @property
    def identity(self) -> Hashable:
        """Equal for tied weights."""
        kind, array, shard = self.kind, self.array, self.shard
        return kind.address(array), tuple(kind.strides(array)), shard.box.shape, shard.dtype


class Values:
    """Making one raises a `UsageError` for anything that cannot be weights."""

    def __init__(self, arrays: object, *, to_write: bool) -> None:
        self.locals: list[Local] = []
        self._to_write = to_write
        self._keys: set[str] = set()
        self._numbers: list[tuple[MutableMapping[Any, Any], object, Any]] = []
        if not isinstance(arrays, Mapping):
            raise InvalidType(
                "weights are a dictionary of arrays, such as model.state_dict(), "
                f"not a {type(arrays).__name__}"
            )
        self._visit(arrays, ())

    def store_numbers(self) -> None:
        """A number cannot be filled, so its place in the dictionary is."""
        for mapping, name, array in self._numbers:
            mapping[name] = type(mapping[name])(array[()])

    def _visit(self, mapping: Mapping[Any, Any], path: tuple[str, ...]) -> None:
        if len(path) > _MAX_DEPTH:
            raise InvalidValue(f"the weights are nested over {_MAX_DEPTH} deep, or hold themselves")
        for name, value in mapping.items():
            if not isinstance(name, str | int) or not str(name).isprintable():
                raise InvalidType(f"a key of weights is printable text or an int, not {name!r:.80}")
            if isinstance(value, Mapping):
                self._visit(value, (*path, str(name)))
                continue
            if (key := ".".join((*path, str(name)))) in self._keys:
                raise InvalidValue(f"two values have the key {key!r:.200}")
            self._keys.add(key)
            if is_setting := _is_a_number(value):
                value = self._array_for(mapping, name, key)
            try:
                self.locals += self._locals_of(key, value, is_setting)
            except BufferError as error:
                raise InvalidType(f"{key!r:.200} cannot be weights: {error}") from None

    def _array_for(self, mapping: Mapping[Any, Any], name: object, key: str) -> Any:
        import numpy

        array = numpy.array(mapping[name])
        if isinstance(mapping, MutableMapping):
            self._numbers.append((mapping, name, array))
        elif self._to_write:
            raise InvalidValue(f"the number at {key!r:.200} is in a read-only mapping")
        return array

    def _locals_of(self, key: str, value: Any, is_setting: bool) -> Iterator[Local]:
        is_several = isinstance(value, list | tuple) and {*map(type, value)} == {Region}
        for each in value if is_several else [value]:
            origin = each.array if isinstance(each, Region) else each
            kind, array = self._plain(origin)
            shape = tuple((each if isinstance(each, Region) else origin).shape)
            own = Box.whole(array.shape)
            if is_dtensor(each):
                places = list(boxes_of(each, own.stop)) or [(Box.whole([0] * len(shape)), own)]
            else:
                places = [(Box.at(each.offset, own.stop) if each is not origin else own, own)]
            for box, local in places:
                shard = Shard(key, str(kind.dtype(array)), array.itemsize, shape, box)
                part = array if local == own else array[local.index(own)]
                yield Local(shard, kind, part, origin, is_setting)

    def _plain(self, value: Any) -> tuple[Kind, Any]:
        array, _ = unwrap(value)
        if getattr(array, "is_meta", False):
            raise BufferError("it is on the meta device; give the model memory with to_empty")
        if (kind := kind_of(array)) is None or kind is BYTES:
            facts = [getattr(value, name, None) for name in ("dtype", "layout", "device")]
            what = ", ".join(str(each) for each in facts if each is not None)
            raise BufferError(
                f"it is a {type(value).__name__}{f' ({what})' * bool(what)}, and not a dense array "
                "or tensor, a number, a DTensor, a Region or a list of Regions"
            )
        if not is_number(str(kind.dtype(array))):
            raise BufferError(f"its dtype is {array.dtype}, and not a native one for numbers")
        if self._to_write and not kind.is_writable(array):
            raise BufferError("it is read-only, expanded or JAX's, and a pull writes to it")
        return kind, kind.undress(array)[0]


def _is_a_number(value: object) -> bool:
    import numpy

    return isinstance(value, numbers.Complex | numpy.bool_)
