"""Turns a fuzzer's bytes into structures that are nearly right, since plain noise fails the first check."""

from softhca.native import Field
from softhca.wire.layout import Nested

UNUSUAL = 240  # if the next byte is at least this, a field gets an unusual value in place of a hinted one


class Draw:
    """`hints` has the values that make sense for fields, by their names."""

    def __init__(self, data, hints=None):
        self.data, self.at = data, 0
        self.hints = dict(hints or {})

    def __bool__(self):
        return self.at < len(self.data)

    def bytes(self, count):
        self.at += count
        return self.data[self.at - count : self.at].ljust(count, b"\0")

    def below(self, limit):
        return int.from_bytes(self.bytes(max(limit - 1, 1).bit_length() + 7 >> 3)) % limit

    def choice(self, options):
        return list(options)[self.below(len(options))]

    def is_unusual(self):
        return self.below(256) >= UNUSUAL

    def number(self, name, width):
        sane = self.choice(self.hints.get(name, [0]))
        sane = 0 if isinstance(sane, bytes) else sane
        return self.unusual(sane, width) if self.is_unusual() else sane % (1 << width)

    def unusual(self, sane, width):
        limit, power = 1 << width, 1 << self.below(width)
        return (
            self.choice([self.below(8), sane + 1, sane - 1, power, power - 1, -1, self.below(limit)]) % limit
        )

    def layout(self, kind, **fixed):
        value = kind()
        for name, field in kind.FIELDS.items():
            if name in fixed:
                drawn = fixed[name]
            elif isinstance(field, Field):
                drawn = self.number(name, field.width)
            elif isinstance(field, Nested):
                drawn = self.layout(field.layout)
            else:
                sane = [hint for hint in self.hints.get(name, ()) if isinstance(hint, bytes)] or [b""]
                drawn = (self.bytes(min(field.size, 24)) if self.is_unusual() else self.choice(sane))[
                    : field.size
                ]
            if drawn:  # fields may overlap, and a zero would wipe out the other
                setattr(value, name, drawn)
        return value

    def mangle(self, data):
        """Now and then it cuts the data short, adds to it or changes a byte."""
        data = bytes(data)
        if not self.is_unusual():
            return data
        at = self.below(len(data) + 1)
        return self.choice([data[:at], data + self.bytes(9), data[:at] + self.bytes(1) + data[at + 1 :]])
