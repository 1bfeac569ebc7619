"""Takes a torch profile of a running engine. Only the thread that runs its steps may call it."""

import logging
import os
import socket
import tempfile
import time
from pathlib import Path

import torch

from baton.config.profiler import ProfilerConfig
from baton.core.errors import BatonError, first_line

log = logging.getLogger(__name__)


class Profiler:
    def __init__(self, config: ProfilerConfig) -> None:
        self._config, self._steps = config, 0
        self._running: torch.profiler.profile | None = None
        try:
            self._folder = Path(config.torch_profiler_dir).expanduser().absolute()
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except (OSError, RuntimeError, ValueError) as error:
            raise BatonError(f"--profiler-config: cannot write in torch_profiler_dir: {first_line(error)}.") from error

    def start(self) -> None:
        if self._running is None:
            self._running = torch.profiler.profile(
                with_stack=self._config.torch_profiler_with_stack,
                record_shapes=self._config.torch_profiler_record_shapes,
                profile_memory=self._config.torch_profiler_with_memory,
                with_flops=self._config.torch_profiler_with_flops,
            )
            self._running.start()
            self._steps = 0

    def count_step(self) -> None:
        self._steps += 1
        if self._steps == self._config.max_iterations:
            self.stop()

    def stop(self) -> None:
        if self._running is None:
            return
        profile, self._running = self._running, None
        path = self._folder / f"{socket.gethostname()}-{os.getpid()}-{time.time_ns()}.pt.trace.json.gz"
        try:
            profile.stop()
            profile.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:  # a lost trace is not worth the requests in progress
            log.error("The profile could not be written: %s", first_line(error))
        else:
            log.info("The profile of %d steps is in %s", self._steps, path)
