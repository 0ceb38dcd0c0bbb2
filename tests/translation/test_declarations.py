"""What the translation writes for Cython. test_compiled.py checks that Cython makes the right code of it."""

import os
from textwrap import dedent

import pytest

BASE = """
    class Base:
        def __init__(self) -> None:
            self.count = 0

        def run(self, times: int = 1) -> None: ...

        def stop(self) -> None: ...
"""
HEAD = """
from enum import Enum, IntFlag
from typing import Final, final
from softhca.base import Base
from softhca.layout import Layout, Octets, bits
from softhca.native import U64, Buffer, Fifo, map_file, short_lived
"""


@pytest.fixture
def translated(stage):
    """The source and the .pxd of a module that starts with HEAD, as lists of stripped lines."""

    def translate(text):
        written = f"{HEAD}\n{dedent(text)}".lstrip("\n")
        source, pxd = stage(base=BASE, hot=written)
        assert source.count("\n") == written.count("\n")
        return [line.strip() for line in source.splitlines()], [line.strip() for line in pxd.splitlines()]

    return translate


@pytest.mark.parametrize(
    ("annotation", "c_type"),
    [
        ("int", "long long"),
        ("U64", "unsigned long long"),
        ("bool", "bint"),
        ("float", "object"),
        ("list[int]", "list"),
        ("Fifo[Base]", "Fifo"),
        ("type[Base]", "object"),
        ("'Base'", "object"),
        ("Base | None", "Base"),
        ("None | Base", "Base"),
        ("int | None", "object"),
        ("Base | Buffer", "object"),
        ("bytes | bytearray | None", "object"),
        ("list[int] | list[str]", "list"),
    ],
)
def test_an_annotation_gives_a_type_that_holds_all_its_values(translated, annotation, c_type):
    _, pxd = translated(f"def take(value: {annotation}) -> None: ...\n")
    assert f"cpdef object take({c_type} value)" in pxd


def test_a_function_declares_its_defaults_its_locals_and_its_error_result(translated):
    _, pxd = translated("""
        def total(items: list[Base], start: U64 = 0) -> int:
            item: Base
            address: U64 = start
            return 0
    """)
    assert pxd[-2:] == [
        "@cython.locals(item=Base, address=ulonglong)",
        "cpdef long long total(list items, unsigned long long start=*) except? 0xBAD",
    ]


@pytest.mark.parametrize(
    "function",
    [
        "def take(): return lambda: 1",
        "def take(): yield 1",
        "def take(): return sum(one for one in ())",
        "def take():\n    def inner(): ...",
        "def take(*values): ...",
        "def take(*, value): ...",
        "def take(value, /): ...",
        "@staticmethod\ndef take(): ...",
    ],
)
def test_a_function_that_needs_python_is_not_declared(translated, function):
    assert not [line for line in translated(function + "\n")[1] if "take" in line]


def test_attributes_get_their_types_from_the_constructor(translated):
    _, pxd = translated("""
        def make() -> Base: ...


        class Leaf(Base):
            def __init__(self, size: int) -> None:
                self.count = 1
                self.size = size
                self.first = self.last = False
                self.base = Base()
                self.made = make()
                self.address: Final[U64] = 0
                self.left, self.right = 1, 2
                self.size = 2
    """)
    assert [line.removeprefix("cdef public ") for line in pxd[pxd.index("cdef class Leaf(Base):") + 1 :]] == [
        "long long size",
        "bint first",
        "bint last",
        "Base base",
        "object made",
        "unsigned long long address",
        "object left",
        "object right",
    ]


@pytest.mark.parametrize(
    "head", ["class Plain(Exception):", "class Plain(Enum):", "@dataclass\nclass Plain:"]
)
def test_other_classes_stay_python_classes(translated, head):
    assert not [line for line in translated(f"{head}\n    pass\n")[1] if "Plain" in line]


def test_only_compiled_names_move_to_the_pxd(translated):
    source, pxd = translated("from softhca.layout import u8 as byte\n")
    assert {"from softhca.base cimport Base", "from softhca.native cimport Buffer"} <= set(pxd)
    assert source[2] == "pass"
    assert source[4] == "from softhca.native import U64, map_file, short_lived"
    assert source[-1] == "from softhca.layout import u8 as byte"


def test_constants_become_c_variables_that_are_set_where_they_are_defined(translated):
    source, pxd = translated("""
        LIMIT: Final = 1 << 4  # a comment
        NAMES: Final[tuple[str, ...]] = (
            "  # no comment",
        )


        class Flag(IntFlag):
            READ = 1


        class Header(Layout, size=8):
            length = bits(0, 0, 16)
            name = Octets(4, 4)


        def use() -> object:
            return LIMIT, NAMES, Flag.READ, Header.length, Header.name, f"{LIMIT}"
    """)
    assert (
        source[-1] == 'return _c_LIMIT, _c_NAMES, _c_Flag__READ, _c_Header__length, Header.name, f"{LIMIT}"'
    )
    assert {
        "LIMIT: Final = 1 << 4; _c_LIMIT = LIMIT  # a comment",
        "); _c_NAMES = NAMES",
        "_c_Flag__READ = Flag.READ",
    } <= set(source)
    assert pxd[-4:] == [
        "cdef Field _c_Header__length",
        "cdef long long _c_Flag__READ",
        "cdef long long _c_LIMIT",
        "cdef tuple _c_NAMES",
    ]


@pytest.mark.parametrize(
    "statement",
    [
        "return Flag.READ.name",
        "return Flag.READ in flags",
        "return flags is Flag.READ",
        "match flags:\n        case Flag.READ: pass",
    ],
)
def test_a_flag_stays_an_object_where_an_integer_would_mean_something_else(translated, statement):
    source, _ = translated(f"class Flag(IntFlag):\n    READ = 1\n\ndef use(flags):\n    {statement}\n")
    assert not [line for line in source if "_c_" in line]


@pytest.mark.parametrize(
    ("head", "method", "directives"),
    [
        ("@final\nclass Leaf:", "pass", ["final", "cclass"]),
        ("@final\nclass Leaf(Base):", "def stop(self) -> None: ...", ["final", "cclass"]),
        ("@final\nclass Leaf(Base):", "def run(self, times: int = 2) -> None: ...", []),
        ("@short_lived\nclass Leaf(Base):", "pass", ["no_gc", "cclass"]),
        (
            "# a comment\n@final\n@short_lived\nclass Leaf:",
            "pass",
            ["freelist(256)", "no_gc", "final", "cclass"],
        ),
    ],
)
def test_decorators_become_cythons(translated, head, method, directives):
    source, _ = translated(f"\n{head}\n    {method}\n")
    assert [line for line in source if line.startswith("@")] == [f"@cython.{name}" for name in directives]


def test_super_and_kept_methods_go_through_python(translated):
    source, _ = translated("""
        class Leaf(Base):
            def stop(self) -> None:
                super().stop()
                keep(self.run, other.stop, self.count, self.run())
    """)
    assert source[-2:] == [
        "super(Leaf, self).stop()",
        'keep(getattr(self, "run"), getattr(other, "stop"), self.count, self.run())',
    ]


def test_an_edit_inside_a_function_restages_that_file_alone(stage, tmp_path):
    def times():
        return {path.name: path.stat().st_mtime_ns for path in (tmp_path / "stage/softhca").iterdir()}

    stage(base=BASE, hot="def one() -> int:\n    return 1\n")
    for path in (tmp_path / "stage/softhca").iterdir():
        os.utime(path, ns=(0, 0))
    stage(base=BASE, hot="def one() -> int:\n    return 2 - 1\n")
    assert [name for name, time in times().items() if time] == ["hot.py"]


@pytest.mark.parametrize(
    ("other_use", "c_type"), [("", "Base"), ("from decimal import Context as Base", "object")]
)
def test_an_imported_constant_keeps_its_class_unless_that_name_is_taken(stage, other_use, c_type):
    base = f"from typing import Final\n{dedent(BASE)}\nSHARED: Final[Base] = Base()\n"
    hot = f"from softhca.base import SHARED\n{other_use}\ndef count() -> int:\n    return SHARED.count\n"
    pxd = stage(base=base, hot=hot)[1].splitlines()
    assert f"cdef {c_type} _c_SHARED" in pxd
    assert ("from softhca.base cimport Base" in pxd) == (c_type == "Base")
