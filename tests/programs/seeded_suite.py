"""`seeded_suite.py SCRIPT ARGUMENT...` runs rdma-core's suite so that each test's outcome is repeatable.

Each test starts with `random` seeded by its name. The tests that create QPs draw their attributes at random,
and skip if the adapter lacks what they have drawn. These draw again, so they skip only if no draw works.
"""

import random
import runpy
import sys
import unittest
from contextlib import suppress
from functools import wraps

DRAWS_ATTRIBUTES = "tests.test_qp.QPTest."
MORE_DRAWS = 30

run_unseeded = unittest.TestCase.run


def drawing_again(method):
    @wraps(method)
    def draw_until_it_runs():
        for _ in range(MORE_DRAWS):
            with suppress(unittest.SkipTest):
                return method()
        return method()

    return draw_until_it_runs


def run_seeded(test, result=None):
    random.seed(test.id())
    if test.id().startswith(DRAWS_ATTRIBUTES):
        name = test.id().removeprefix(DRAWS_ATTRIBUTES)
        setattr(test, name, drawing_again(getattr(test, name)))
    return run_unseeded(test, result)


unittest.TestCase.run = run_seeded
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
