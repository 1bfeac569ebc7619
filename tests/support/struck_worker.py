"""`baton`, but a pull takes many reads, and the third after a signal's number appears in $STRIKE sends it that."""

import os
import threading
from pathlib import Path

from baton.engine.connector import worker_side
from baton.engine.transfer.rank_blocks import RankBlocks
from baton_cli.main import main

order, read, lock, reads = Path(os.environ["STRIKE"]), RankBlocks.read, threading.Lock(), []


def struck_read(*args):
    with lock:
        reads[:] = [*reads, args] if order.exists() else []
        if len(reads) == 3:
            fault = int(order.read_text())
            order.unlink()
            os.kill(os.getpid(), fault)
    read(*args)


worker_side.RUN_BYTES, RankBlocks.read = 1, struck_read
main()
