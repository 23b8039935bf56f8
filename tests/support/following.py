"""A source, followed on an event loop in another thread."""

import asyncio
import contextlib
import threading

from support.tracking import tracked


class Following(contextlib.AbstractContextManager):
    def __init__(self, source):
        self.tracker = tracked()
        self.complete = threading.Event()
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(source.follow(self.tracker, self.complete.set))
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=(asyncio.wait([self._task]),))
        self._thread.start()

    def services(self):
        return {name.partition("/")[2] for name in self.tracker.services()}

    def error(self):
        return self._task.exception() if self._task.done() else None

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()
        self._loop.close()
