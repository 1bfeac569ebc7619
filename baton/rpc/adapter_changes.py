"""The adapters that were loaded and unloaded at run time. Any router or worker may restart, so each keeps the list."""

from baton.rpc import worker_pb2 as pb

Change = pb.AdapterChanges.Change

MAX_LOADED = 1024
# An unloading is remembered, or a peer that missed it would bring the adapter back.
_MOST_UNLOADED = 1024


def merged(*lists: pb.AdapterChanges) -> pb.AdapterChanges:
    """The latest change of each name. The order of `lists` makes no difference, so peers come to agree."""
    oldest_first = sorted((change for each in lists for change in each.changes), key=_age)
    latest = sorted({change.adapter.name: change for change in oldest_first}.values(), key=_age)
    unloaded = [change for change in latest if change.is_unloaded]
    return pb.AdapterChanges(changes=[*(each for each in latest if not each.is_unloaded), *unloaded[-_MOST_UNLOADED:]])


def _age(change: Change) -> tuple[int, bytes]:
    return change.time, change.SerializeToString()
