"""The translation refuses what would fail or change its meaning, and names the file, line and cause."""

from textwrap import dedent

import pytest

from tools.rules import TranslationError

OTHER = """
    from typing import Final, final

    NAME: Final = "text"


    class Base:
        def run(self) -> None: ...


    @final
    class Leaf: ...


    def helper() -> None: ...
"""
HEAD = """\
from enum import IntEnum
from typing import Final, final
from softhca.other import NAME, Base, Leaf, helper
"""
HERE = "# here"
# Each case has its cause, and a module whose faulty line is marked.
CASES = {
    "attribute in a method": (
        "self.late must first be set at the top level of __init__",
        """
        class Sample:
            def run(self) -> None:
                self.late = 1  # here
        """,
    ),
    "attribute under an if": (
        "self.maybe must first be set at the top level of __init__",
        """
        class Sample:
            def __init__(self, wanted: bool) -> None:
                if wanted:
                    self.maybe = 1  # here
        """,
    ),
    "deleted attribute": (
        "cannot be deleted",
        """
        class Sample:
            def __init__(self) -> None:
                self.count = 1
                del self.count  # here
        """,
    ),
    "replaced method": (
        "self.run is a method",
        """
        class Sample(Base):
            def __init__(self) -> None:
                self.run = print  # here
        """,
    ),
    "default in the class": (
        "the class cannot also set it",
        """
        class Sample:
            count = 0  # here

            def __init__(self) -> None:
                self.count = 1
        """,
    ),
    "cached property": (
        "needs a __dict__",
        """
        class Sample:
            @cached_property
            def count(self) -> int: ...  # here
        """,
    ),
    "vars": (
        "needs a __dict__",
        """
        class Sample:
            def show(self) -> None:
                print(vars(self))  # here
        """,
    ),
    "import as": (
        "cannot be imported under another name",
        "from softhca.other import Base as Parent  # here",
    ),
    "function as a value": ("helper is a C function here", "HANDLERS = [helper]  # here"),
    "several bases": ("has several bases", "class Sample(Base, Exception): ...  # here"),
    "metaclass": ("cannot have a metaclass", "class Sample(metaclass=type): ...  # here"),
    "final base": ("derives from Leaf, which is final", "class Sample(Leaf): ...  # here"),
    "override with a lambda": (
        "run overrides a C method of Base",
        """
        class Sample(Base):
            def run(self) -> None:  # here
                print(lambda: 1)
        """,
    ),
    "override by assignment": (
        "run overrides a C method of Base",
        """
        class Sample(Base):
            run = print  # here
        """,
    ),
    "two annotations": (
        "two different types",
        """
        def sample() -> None:
            value: int = 1
            value: bool = True  # here
        """,
    ),
    "imported Final": (
        "write Final[T] at src/softhca/other.py:3",
        """
        def sample() -> str:
            return NAME  # here
        """,
    ),
    **{
        f"Final = {value}": (
            cause,
            f"""
            class Kind(IntEnum):
                ONE = 1

            VALUE: Final = {value}

            def sample() -> object:
                return VALUE  # here
            """,
        )
        for value, cause in [
            *((value, "is not plainly an int") for value in ("1.5", "True", "1 / 2", "Kind.ONE", "helper()")),
            ("1 << 63", "does not fit a signed 64-bit integer"),
        ]
    },
    "constant on two lines": (
        "the constant Kind.ONE must be written on one line",
        """
        class Kind(IntEnum):
            ONE = 1

        def sample() -> object:
            return (Kind  # here
                .ONE)
        """,
    ),
    "hidden constant": (
        "a function cannot bind that name",
        """
        LIMIT: Final = 1

        def sample(LIMIT: int) -> int:
            return LIMIT  # here
        """,
    ),
    "no line for a directive": (
        "needs one more blank line",
        """
        LIMIT = 1
        @final
        class Sample: ...  # here
        """,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_refusal_names_its_place_and_its_cause(stage, name):
    cause, body = CASES[name]
    text = HEAD + dedent(body) + "\n"
    line = text[: text.index(HERE)].count("\n") + 1
    with pytest.raises(TranslationError) as refusal:
        stage(other=OTHER, hot=text)
    (message,) = str(refusal.value).splitlines()
    assert message.startswith(f"src/softhca/hot.py:{line}: ")
    assert cause in message


def test_every_fault_is_reported_at_once(stage):
    with pytest.raises(TranslationError) as refusal:
        stage(other=OTHER, hot=HEAD + "class One(Leaf): ...\nclass Two(Leaf): ...\n")
    assert [line.split(":")[1] for line in str(refusal.value).splitlines()] == ["4", "5"]


def test_a_property_may_be_set_anywhere(stage):
    text = """
        class Sample:
            @property
            def size(self) -> int: ...

            @size.setter
            def size(self, value: int) -> None: ...

            def grow(self) -> None:
                self.size += 1
    """
    assert "cdef public" not in stage(hot=text)[1]
