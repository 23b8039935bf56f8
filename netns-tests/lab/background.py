"""An action repeated on a thread, for as long as a block runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def repeating(action: Callable[[], object], pause: float) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(pause):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
