"""Classes drawn from a mix of features behave in a worker as they do at home."""

import random
import subprocess
import sys
import textwrap

import pytest

from tests.ordinary.support import script

LIBRARY = """
REGISTRY = {}

class Plugin:
    __slots__ = ()
    def __init_subclass__(cls, *, key="", **rest):
        super().__init_subclass__(**rest)
        cls.key = key
        REGISTRY[key] = cls

class Listing(type):
    def __new__(meta, name, bases, namespace, **keywords):
        namespace["public"] = sorted(each for each in namespace if each[0] != "_")
        return super().__new__(meta, name, bases, namespace, **keywords)
"""

COMMON = """
import abc, copy, dataclasses, enum, functools, inspect, pickle, re, typing
import attrs, msgspec, pydantic, library

T = typing.TypeVar("T")
Id = typing.NewType("Id", int)
SCALE, SEEN, UNSET = 3, [], object()

class Keyed:
    __slots__ = ()
    def __init_subclass__(cls, *, level, **rest):
        super().__init_subclass__(**rest)
        assert level not in SEEN
        SEEN.append(level)
        cls.level = level

class Counting(abc.ABCMeta):
    made = 0
    def __init__(cls, *args, **keywords):
        super().__init__(*args)
        cls.number = Counting.made = Counting.made + 1
    def describe(cls):
        return f"{cls.__name__} is number {cls.number}"

class Abstract(abc.ABC):
    __slots__ = ()
    @abc.abstractmethod
    def method(self): ...

class Named:
    def __set_name__(self, owner, name):
        self.name = name
    def __get__(self, instance, owner):
        return self.name

def attempt(fn):
    try:
        return re.sub("0x[0-9a-f]+", "", repr(fn()))
    except Exception as error:
        return type(error).__name__

def observe(cls, make):
    it = make(cls)
    fields = lambda: [
        (f.name, f.default is dataclasses.MISSING, f.default_factory, f.kw_only, dict(f.metadata))
        for f in dataclasses.fields(cls)
    ]
    looks = dict(
        names=lambda: (cls.__module__, cls.__qualname__, cls.__doc__, type(cls), cls.__mro__),
        slots=lambda: (hasattr(it, "__dict__"), getattr(cls, "__slots__", None)),
        hints=lambda: typing.get_type_hints(cls),
        method_hints=lambda: typing.get_type_hints(cls.method),
        signature=lambda: list(inspect.signature(cls).parameters),
        values=lambda: (it.x, it.y),
        text=lambda: repr(it),
        equal=lambda: (it == make(cls), copy.copy(it) == it, hash(it) == hash(make(cls))),
        order=lambda: it < make(cls),
        assign=lambda: setattr(copy.copy(it), "stray", 1),
        pickled=lambda: pickle.loads(pickle.dumps(it)).x,
        method=lambda: it.method(),
        extras=lambda: [attempt(lambda: getattr(it, n)) for n in ("doubled", "named", "cached")],
        on_class=lambda: [attempt(getattr(cls, n, int)) for n in ("build", "static", "describe")],
        hooks=lambda: [getattr(cls, n, None) for n in ("level", "key", "public", "late")],
        registered=lambda: HAS_STATEMENTS and library.REGISTRY[cls.key] is cls,
        abstract=lambda: (isinstance(it, Abstract), inspect.isabstract(cls)),
        generic=lambda: cls[int],
        fields=fields,
        replaced=lambda: dataclasses.asdict(dataclasses.replace(it, x=9)),
        attrs=lambda: (attrs.asdict(attrs.evolve(it, x=9)), attrs.fields(cls).y.default),
        model=lambda: (cls.model_validate({"x": "5"}).model_dump(), cls.model_json_schema()),
        invalid=lambda: cls(x="no number"),
        struct=lambda: msgspec.json.decode(msgspec.json.encode(it), type=cls),
        encoded=lambda: msgspec.json.encode(it),
        members=lambda: [(m.name, m.value, m.x, m is cls(m.value), m is cls[m.name]) for m in cls],
        flags=lambda: cls.A | cls.B,
    )
    return {name: attempt(look) for name, look in looks.items()}

def check(cls, make):
    remote, local = there(observe, cls, make), observe(cls, make)
    differences = {key: (it, remote[key]) for key, it in local.items() if it != remote[key]}
    assert not differences, (cls, differences)
    for back in (there(make, cls), there(lambda it: it, make(cls))):
        assert type(back) is cls and (back.x, back.y) == (make(cls).x, make(cls).y), cls
"""

MEMBERS = [
    "@property\ndef doubled(self): return self.x * 2",
    "@classmethod\ndef build(cls): return cls.__name__, SCALE",
    "@staticmethod\ndef static(value=UNSET): return value is UNSET",
    "@functools.cached_property\ndef cached(self): return SCALE",
]


def draw_class(rng, name):
    """Its lines, and the source of a function that makes an instance."""

    def some(*options):
        return [each for each in options if rng.random() < 0.4]

    kind = rng.choice(["plain", "dataclass", "attrs", "pydantic", "struct", "enum", "tuple"])
    decorators, bases, keywords, make = [], [], [], "lambda cls: cls(x=4)"
    body = ["x: Id", "y: typing.Optional['Later'] = None"]
    if kind == "plain":
        body = [*some("__slots__ = ('x', 'y')", "named = Named()"), "x: Id", "y: 'Later'"]
        body += ["def __init__(self, x): super().__init__(); self.x, self.y = x, SCALE"]
    elif kind == "dataclass":
        options = some("slots=True", "frozen=True", "order=True", "kw_only=True")
        decorators = [f"@dataclasses.dataclass({', '.join(options)})"]
        body += some("z: list = dataclasses.field(default_factory=list, metadata={'unit': 'm'})")
    elif kind == "attrs":
        decorators = [f"@attrs.define({', '.join(some('slots=False', 'frozen=True'))})"]
        body[0] += " = attrs.field(converter=int, validator=attrs.validators.gt(0))"
    elif kind == "pydantic":
        bases, keywords = ["pydantic.BaseModel"], some("frozen=True", "extra='allow'")
        body += some(
            "@pydantic.field_validator('x')\n@classmethod\ndef up(cls, x): return x * SCALE"
        )
    elif kind == "struct":
        bases = ["msgspec.Struct"]
        keywords = some("frozen=True", "kw_only=True", "tag=True", "rename='upper'", "order=True")
        body += some("z: list[int] = []", "def __post_init__(self): int(self.x)")
    elif kind == "enum":
        bases = [rng.choice(["enum.Enum", "enum.IntEnum", "enum.Flag", "float, enum.Enum"])]
        body = ["A = 1", "B = 2", *some("ALIAS = 1")]
        body += ["def __init__(self, n): self.x, self.y = n * SCALE, self.name"]
        make = "lambda cls: cls.B"
    else:
        bases = ["typing.NamedTuple"]
    if kind in ("plain", "dataclass", "attrs"):
        bases = some("Abstract", "typing.Generic[T]")
        is_copied = any("slots=True" in it or "attrs" in it for it in decorators)
        hook = rng.choice(["", "", "keyed", "counting", "plugin", "listing"])
        if hook == "keyed" and not is_copied:
            bases, keywords = ["Keyed", *bases], [f"level={name!r}"]
        elif hook == "plugin" and not is_copied:
            bases, keywords = ["library.Plugin", *bases], [f"key={name!r}"]
        elif hook == "counting":
            keywords = ["metaclass=Counting"]
        elif hook == "listing" and "Abstract" not in bases:
            keywords = ["metaclass=library.Listing"]
    body += [
        *some(*MEMBERS),
        "def method(self, other: 'Later' = None) -> Id: return self.x + SCALE",
    ]
    header = [*decorators, f"class {name}({', '.join(bases + keywords)}):"]
    lines = [*header, textwrap.indent("\n".join([*some("'A docstring.'"), *body]), "    ")]
    if kind != "enum":
        lines += some(f"{name}.late = ['set afterwards']")
    return "\n".join(lines), make


def draw_script(seed, *, has_source):
    rng, parts, checks = random.Random(seed), [f"HAS_STATEMENTS = {has_source}", COMMON], []
    for number in range(60):
        source, make = draw_class(rng, name := f"C{number}")
        if rng.random() < 0.3:
            inner = textwrap.indent(f"{source}\nreturn {name}", "    ")
            source = f"def define():\n{inner}\n{name} = define()"
        parts.append(source)
        checks.append(f"check({name}, {make})")
    parts.append("@dataclasses.dataclass\nclass Later:\n    z: int = 0")
    first = "from __future__ import annotations" if seed % 2 else ""
    return script("\n".join([*parts, *checks, "print('checked')"]), first)


@pytest.mark.one_case
@pytest.mark.parametrize("has_source", [True, False], ids=["from a file", "from stdin"])
@pytest.mark.parametrize("seed", range(2))
def test_a_class_is_the_same_in_a_worker(tmp_path, seed, has_source):
    (tmp_path / "library.py").write_text(LIBRARY)
    source = draw_script(seed + 2 * has_source, has_source=has_source)
    (tmp_path / "job.py").write_text(source)
    command = [sys.executable, "job.py" if has_source else "-"]
    done = subprocess.run(command, input=source, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "checked\n", done.stderr
