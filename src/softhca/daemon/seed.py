"""The seed from which a fabric makes its random choices."""

import random

from softhca.trace import explain

SEEDS = 1_000_000


class Seed:
    def __init__(self, given: int | None) -> None:
        self.value = random.randrange(SEEDS) if given is None else given
        self.is_known = given is not None

    def announce(self, chooser: str) -> None:
        """Tells the user once how to repeat the run. `chooser` is what has begun to use the seed."""
        if not self.is_known:
            self.is_known = True
            explain(chooser, f"--seed {self.value} repeats these choices")
