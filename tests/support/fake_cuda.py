"""A `torch.cuda` that computes nothing, but knows which work is sure to come before which."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from weakref import WeakKeyDictionary, WeakSet

import torch

GIB = 2**30


class _Stream:
    def __init__(self, cuda):
        self._cuda = cuda
        self.follows = Counter()
        """For each stream, how many of its launches end before this one's next."""

    def record_event(self):
        return _Event(self._cuda, self.follows.copy())


class _Event:
    def __init__(self, cuda, follows):
        self._cuda, self.follows, self.number = cuda, follows, len(cuda.timeline)
        cuda.timeline.append(("record", self.number))

    def synchronize(self):
        self._cuda.timeline.append(("wait", self.number))
        self._cuda.wait_for(self.follows)


class _Graph:
    def __init__(self, cuda):
        self._cuda, self.stream, self.reads, self.writes = cuda, None, WeakSet(), WeakSet()

    def replay(self):
        assert self.stream, "a graph is replayed after its reset"
        self._cuda._queue(self.reads, self.writes)
        self._cuda.timeline.append("graph")

    def reset(self):
        self.stream = None


class FakeCuda:
    """`timeline` has what the host did: kernels by name, "graph", "upload", "download", ("record", n), ("wait", n)."""

    def __init__(self, gpu_info, total=80 * GIB, available=None, working=GIB):
        self.timeline, self.ranges, self.graphs, self.pinned = [], [], [], []
        self.registered = {}
        self.default_stream = self._current = _Stream(self)
        self.nvtx = SimpleNamespace(range=self._range)
        self._info, self._memory, self._working = gpu_info, (available or total, total), working
        self._streams, self._seen_by_host, self._copies = [self._current], Counter(), []
        self._written, self._capturing = WeakKeyDictionary(), None

    def launch(self, inputs, outputs):
        """A kernel's results are among its `inputs`, so those that are still unwritten are taken as outputs too."""
        reads, writes = ({tensor.untyped_storage() for tensor in each} for each in (inputs, outputs))
        writes |= {storage for storage in reads if storage not in self._written}
        if graph := self._capturing:
            graph.reads |= reads
            graph.writes |= writes
        self._queue(reads, writes)

    def _queue(self, reads, writes):
        stream = self._current
        stream.follows |= self._seen_by_host
        for storage in reads:
            writer, count = self._written.get(storage, (stream, 0))
            assert stream.follows[writer] >= count, "a stream reads what another may not have written yet"
        stream.follows[stream] += 1
        self._written.update(dict.fromkeys(writes, (stream, stream.follows[stream])))

    def pin(self, tensor):
        self.pinned.append(tensor.zero_())
        return tensor

    def copy(self, source, target, non_blocking):
        host = target if source.is_meta else source
        storages = {tensor.untyped_storage().data_ptr() for tensor in self.pinned}
        is_registered = any(0 <= host.data_ptr() - start < size for start, size in self.registered.items())
        assert non_blocking, "a copy blocks the host"
        assert is_registered or host.untyped_storage().data_ptr() in storages, "a copy blocks the host"
        assert not self._capturing, "a graph holds a copy to or from the host"
        self.timeline.append("download" if source.is_meta else "upload")
        self.launch(*([source], []) if source.is_meta else ([], [target]))
        if source.is_meta:
            target.view(-1).view(torch.uint8).fill_(255)  # -1 or NaN until an event says that it has arrived
        stream = self._current
        self._copies.append((stream, stream.follows[stream], host, None if source.is_meta else host.clone()))

    def wait_for(self, follows):
        assert not self._capturing, "the host waits during a capture"
        self._seen_by_host |= follows
        pending, self._copies = self._copies, []
        for stream, count, host, sent in pending:
            if count > self._seen_by_host[stream]:
                self._copies.append((stream, count, host, sent))
            elif sent is None:
                host.fill_(2)
            else:
                assert host.numpy().tobytes() == sent.numpy().tobytes(), "a pinned buffer changed during its copy"

    @contextmanager
    def _range(self, name):
        self.ranges.append(name)
        yield

    # The rest have the names and arguments of torch's own.

    def get_device_properties(self, device):
        (major, minor), info = self._info.capability, self._info
        return SimpleNamespace(name=info.name, major=major, minor=minor, multi_processor_count=info.processors)

    def cudart(self):
        def register(address, size, flags):
            self.registered[address] = size
            return 0

        return SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=self.registered.pop)

    def Stream(self, priority=0):
        self._streams.append(_Stream(self))
        return self._streams[-1]

    def current_stream(self):
        return self._current

    @contextmanager
    def stream(self, stream):
        before, self._current = self._current, stream
        try:
            yield
        finally:
            self._current = before

    def synchronize(self):
        for stream in self._streams:
            self.wait_for(stream.follows)

    def CUDAGraph(self):
        self.graphs.append(_Graph(self))
        return self.graphs[-1]

    def graph_pool_handle(self):
        return object()

    @contextmanager
    def graph(self, cuda_graph, pool, stream, capture_error_mode):
        self.synchronize()
        cuda_graph.stream, self._capturing = stream, cuda_graph
        try:
            with self.stream(stream):
                yield
        finally:
            self._capturing = None
        self._seen_by_host |= stream.follows  # none of it has really been queued

    def mem_get_info(self):
        return self._memory

    def empty_cache(self):
        pass

    reset_peak_memory_stats = empty_cache

    def memory_allocated(self):
        return 0

    memory_reserved = memory_allocated

    def max_memory_reserved(self):
        return self._working
