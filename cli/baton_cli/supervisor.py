"""Runs services as child processes: it relays their logs, restarts those that die, and leaves none behind."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, NoReturn

from baton.core.errors import BatonError
from baton_cli.config import ENV_PREFIX, ERROR_PREFIX, SUPERVISED_SETTINGS

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_STOP_SECONDS = 3
_DRAIN_SECONDS = 60
_LONGEST_RESTART_DELAY = 30
# A service that lived this long was not in a crash loop.
_STEADY_SECONDS = 10


class Service:
    def __init__(self, name: str, command: str, settings: Mapping[str, object], environment: Mapping[str, str]) -> None:
        self.name, self._command = name, command
        # Settings go by environment, which unlike a command line other users cannot read.
        given = {key: value for key, value in settings.items() if value is not None}
        self._environment = {key: value for key, value in os.environ.items() if not key.startswith(ENV_PREFIX)}
        self._environment |= {SUPERVISED_SETTINGS: json.dumps(given), **environment}
        self._restart_delay = 0.0
        self._restart_at: float | None = None
        self._muted = False
        self._start()

    def failure(self) -> str | None:
        """Why it has ended, if it has."""
        if (code := self._process.poll()) is None:
            return None
        self._relay.join(timeout=1)
        cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return self._error or f"{self.name} {cause}."

    def restart_if_dead(self) -> None:
        now = time.monotonic()
        if self._restart_at is None and (failure := self.failure()):
            self._close_pipes()
            delay = 0 if now - self._started > _STEADY_SECONDS else self._restart_delay
            self._restart_at, self._restart_delay = now + delay, min(2 * delay or 1, _LONGEST_RESTART_DELAY)
            log.warning("%s Restarting %s%s.", failure, self.name, f" in {delay:.0f} s" if delay else "")
        if self._restart_at is not None and now >= self._restart_at:
            self._restart_at = None
            self._start()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ask_to_stop(self) -> None:
        self._muted = True  # each service would only report that the others are going
        self._process.terminate()

    def wait_or_kill(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        self._process.kill()
        self._process.wait()
        self._close_pipes()

    def _start(self) -> None:
        self._started, self._error = time.monotonic(), ""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "baton_cli.child", self._command],  # -P: import nothing from this folder
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches the supervisor alone, which then stops the rest
        )
        self._relay = threading.Thread(target=self._relay_log, args=[self._process.stdout], daemon=True)
        self._relay.start()

    def _relay_log(self, lines: IO[str]) -> None:
        with lines:
            for line in map(str.rstrip, lines):
                if line.startswith(ERROR_PREFIX):
                    self._error = line.removeprefix(ERROR_PREFIX)  # kept, so that it is said once for all workers
                elif line.startswith('{"time"') and not self._muted:
                    sys.stderr.write(f"{line}\n")  # JSON, which names its service already
                elif not self._muted:
                    log.info("%-10s %s", self.name, line)

    def _close_pipes(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()


class Supervisor:
    def __init__(self) -> None:
        self._services: list[Service] = []
        self._retiring: dict[Service, float] = {}
        """With the time at which each is killed."""

    @property
    def names(self) -> set[str]:
        """Of every service that may still have a process."""
        return {service.name for service in (*self._services, *self._retiring)}

    def start(self, name: str, command: str, settings: Mapping[str, object], environment: Mapping[str, str]) -> None:
        self._services.append(Service(name, command, settings, environment))

    def retire(self, name: str) -> None:
        """Let it drain, and do not start it again."""
        service = next(service for service in self._services if service.name == name)
        self._services.remove(service)
        self._retiring[service] = time.monotonic() + _DRAIN_SECONDS
        service.ask_to_stop()

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        """A service that dies before the fleet was ever ready would only die again."""
        while not is_ready():
            for service in self._services:
                if failure := service.failure():
                    raise BatonError(failure)
            time.sleep(_POLL_SECONDS)

    def keep_running(self, adjustments: Sequence[Callable[[], None]]) -> NoReturn:
        while True:
            for service in self._services:
                service.restart_if_dead()
            for service, deadline in list(self._retiring.items()):
                if service.has_ended or time.monotonic() > deadline:
                    service.wait_or_kill(0)
                    del self._retiring[service]
            for adjust in adjustments:
                adjust()
            time.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        deadline = time.monotonic() + _STOP_SECONDS
        for service in self._services:
            service.ask_to_stop()
        for service in (*self._services, *self._retiring):
            service.wait_or_kill(deadline)
