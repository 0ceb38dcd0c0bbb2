import os

from softhca.loop import Loop
from softhca.scheduler import Scheduler


def test_a_new_descriptor_does_not_get_the_event_of_a_closed_one_with_its_number():
    loop, called = Loop(Scheduler()), []
    first, second, quiet = os.eventfd(1), os.eventfd(1), os.eventfd(0)

    def replace(other):
        loop.unwatch(other)
        os.dup2(quiet, other)
        loop.watch(other, lambda: called.append("quiet"))
        called.append("ready")

    loop.watch(first, lambda: replace(second))
    loop.watch(second, lambda: replace(first))
    with loop.epoll:
        loop.poll(0)
    for descriptor in (first, second, quiet):
        os.close(descriptor)
    assert called == ["ready"]
