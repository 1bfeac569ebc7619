"""Moves KV between an engine and a store, without ever making a step wait for the store.

The scheduler's side decides what moves and says so in a `ConnectorMeta`; the worker's side moves it.
"""

import threading

from baton.engine.compute_rate import ComputeRate
from baton.engine.connector.scheduler_side import SchedulerConnector
from baton.engine.connector.worker_side import WorkerConnector
from baton.engine.kv_cache.tensors import Blocks
from baton.stores.interface import Store
from baton.stores.value import MAX_HEADER_BYTES


def create_connector(
    store: Store, namespace: str, cache: Blocks, rate: ComputeRate, wakeup: threading.Event
) -> tuple[SchedulerConnector, WorkerConnector]:
    scheduler_side = SchedulerConnector(store, namespace, cache.block_bytes + MAX_HEADER_BYTES, wakeup)
    return scheduler_side, WorkerConnector(store, cache, rate, wakeup)
