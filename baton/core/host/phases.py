"""Times the phases of a start."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


@contextmanager
def phase(done: str) -> Iterator[None]:
    """Logs `done`, such as "Loaded the weights", with the time that the block took."""
    started = time.monotonic()
    yield
    log.info("%s in %.1f s", done, time.monotonic() - started)
