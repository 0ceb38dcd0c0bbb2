"""Prints what the sample does, as Python code that uses it would see it. This file is never compiled."""

import traceback

from softhca.sample_base import Colour, Item, Right, Stage

from softhca import sample_leaf as leaf


class Student(Stage):
    def forward(self, item):
        return 1000 + super().forward(item)


def show(name, function, *arguments):
    try:
        print(name, function(*arguments))
    except ValueError as error:
        print(name, repr(error), "in line", traceback.extract_tb(error.__traceback__)[-1].lineno)
    except (ArithmeticError, AttributeError) as error:  # Cython words these differently
        print(name, type(error).__name__)


doubler = leaf.Doubler()
show("override in Python", Student().receive, Item(1))
show("override in a final class", doubler.receive, Item(2))
show("override with a default", leaf.Shifter().receive, Item(3))
show("inherited callback", doubler.callbacks[0], Item(4))
show("own callback", doubler.callbacks[1], Item(5))
show("callback with a default", doubler.callbacks[2])
show("callback from another module", leaf.callback_of(Item(6)))
show("callbacks are equal", lambda: doubler.callbacks[0] == doubler.receive)
show("inherited attribute", lambda: doubler.calls)
show("union", lambda: [leaf.size_of(data) for data in (b"a", bytearray(2), None)])
show("None", leaf.value_of, None)
for operands in ((7, -2), (0xBAD, 1), (-1, 1), (1, 0)):
    show("division", leaf.divide, *operands)
show("unsigned", leaf.masked, 2**64 - 2)
show("enumerations", leaf.describe, Right.READ, Colour.RED)
for length in (0xABC, 0x1000):
    show("layout", leaf.round_trip, length)
