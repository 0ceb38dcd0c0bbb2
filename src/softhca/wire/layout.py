"""Binary structures, declared as the tables of a manual.

A subclass of `Layout` lists its fields with their offsets: `bits` for the big-endian fields of packets and
cards, and `u8` to `u64` for the members of C structures. An instance is a buffer of the structure's size, and
its fields read and write those bytes in place. Hot code makes no instance, and uses the fields on a larger
buffer: `ring.get(slot, SendWqe.opcode)`.
"""

from __future__ import annotations

from typing import Any, ClassVar, Generic, Self, TypeVar, overload

from softhca.native import Buffer, Field, Structure

L = TypeVar("L", bound="Layout")
WORD_BITS = 32
U64_LIMIT = 1 << 64


def bits(offset: int, lowest: int, width: int) -> Field:
    """A big-endian field, by the offset of its 32-bit word and its lowest bit. Bit 0 is least significant."""
    return Field(offset, 8 if width > WORD_BITS else 4, lowest, width, True)


def u8(offset: int) -> Field:
    """An 8-bit member of a C structure. `u16`, `u32` and `u64` are wider ones, in the host's byte order."""
    return Field(offset, 1, 0, 8, False)


def u16(offset: int) -> Field:
    return Field(offset, 2, 0, 16, False)


def u32(offset: int) -> Field:
    return Field(offset, 4, 0, 32, False)


def u64(offset: int) -> Field:
    return Field(offset, 8, 0, 64, False)


class Octets:
    """A byte string. A shorter value is padded with zeros."""

    def __init__(self, offset: int, size: int) -> None:
        self.offset = offset
        self.size = size

    def __get__(self, instance: Buffer, owner: type) -> bytes:
        return instance.read(self.offset, self.size)

    def __set__(self, instance: Buffer, value: bytes) -> None:
        instance.part(self.offset, self.size).write(0, value.ljust(self.size, b"\0"))


class Nested(Generic[L]):
    """One layout inside another."""

    def __init__(self, offset: int, layout: type[L]) -> None:
        self.offset = offset
        self.size = layout.SIZE
        self.layout = layout

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: Buffer, owner: type) -> L: ...
    def __get__(self, instance: Buffer | None, owner: type) -> L | Self:
        return self if instance is None else self.layout.at(instance, self.offset)

    def __set__(self, instance: Buffer, value: L) -> None:
        instance.copy(self.offset, value, 0, self.size)


def is_zero(value: int | bytes | Layout) -> bool:
    return not (value if isinstance(value, int) else any(bytes(value)))


def show(value: int | bytes | Layout) -> str:
    if isinstance(value, bytes):
        return value.rstrip(b"\0").hex()
    return hex(value) if isinstance(value, int) else repr(value)


class Layout(Structure):
    SIZE: ClassVar[int]
    FIELDS: ClassVar[dict[str, Field | Octets | Nested[Any]]] = {}

    def __init_subclass__(cls, size: int) -> None:
        cls.SIZE = size
        own = {name: item for name, item in vars(cls).items() if isinstance(item, Field | Octets | Nested)}
        if hidden := [name for name in own if hasattr(Layout, name)]:
            raise TypeError(f"{cls.__name__}.{hidden[0]} would hide an attribute of every layout")
        cls.FIELDS = cls.FIELDS | own

    @classmethod
    def at(cls, buffer: Buffer, offset: int = 0) -> Self:
        """Returns a view of the structure at `offset`, so that changes go to `buffer`."""
        return buffer.part_as(cls, offset, cls.SIZE)

    def with_ones(self, *fields: Field) -> Self:
        """Returns a copy in which all bits of these fields are set."""
        copy = self.parse(bytes(self))
        for field in fields:
            copy.put(0, field, (1 << field.width) - 1)
        return copy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and bytes(self) == bytes(other)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        """Leaves out the fields that are zero."""
        values = ((name, getattr(self, name)) for name in self.FIELDS)
        shown = (f"{name}={show(value)}" for name, value in values if not is_zero(value))
        return f"{type(self).__name__}({', '.join(shown)})"
