"""The file behind a driver's own event channel."""

import fcntl
import os
from contextlib import suppress

from softhca.host.events import EventFile
from softhca.host.uverbs.resources import FileResources
from softhca.verbs.methods import EventChannel

ANY_SIZE = 0


class ChannelFile(EventFile):
    def __init__(self, resources: FileResources, channel: EventChannel) -> None:
        super().__init__(resources.loop, ANY_SIZE)
        self.resources = resources
        self.channel = channel
        # With O_DIRECT a pipe gives one record to each `read`, as Linux's event files do. Where a sandbox
        # refuses that, a reader whose buffer has the size of one record notices no difference.
        with suppress(OSError):
            fcntl.fcntl(self.writer, fcntl.F_SETFL, os.O_NONBLOCK | os.O_DIRECT)
        resources.event_files.add(self)
        channel.post = self.post
        self.on_close = self.tell_driver

    def tell_driver(self) -> None:
        self.resources.event_files.discard(self)
        self.channel.on_close()
