"""A table of commands: which function handles each opcode, and what its dispatcher must know to call it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Details = TypeVar("Details")
Handler = TypeVar("Handler", bound=Callable[..., Any])


@dataclass(frozen=True)
class CommandRow(Generic[Details]):
    handler: Callable[..., Any]
    details: Details
    """For example the layouts of the request and the response, or the states in which it is allowed."""


class CommandTable(dict[int, CommandRow[Details]]):
    def handles(self, details: Details, *opcodes: int) -> Callable[[Handler], Handler]:
        """A decorator that enters a function as the handler of these opcodes."""

        def register(handler: Handler) -> Handler:
            for opcode in opcodes:
                assert opcode not in self, f"opcode {opcode} has two handlers"
                self[opcode] = CommandRow(handler, details)
            return handler

        return register
