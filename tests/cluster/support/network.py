"""A network that nothing can leave: a namespace with a bridge, and another for each pod.

A namespace belongs to a thread, and passes to the threads and processes that it starts.
"""

import ctypes
import itertools
import os
from contextlib import contextmanager

from pyroute2 import IPRoute

NODE_IP = "10.77.0.1"
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextmanager
def new_namespace():
    """This thread is in it meanwhile. Yields a descriptor of the one that it came from."""
    outer = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        _check(_libc.unshare(_CLONE_NEWNET))
        with IPRoute() as links:
            links.link("set", ifname="lo", state="up")
        yield outer
    finally:
        _libc.setns(outer, _CLONE_NEWNET)
        os.close(outer)


def _raise_link(links, name, address):
    (index,) = links.link_lookup(ifname=name)
    links.addr("add", index=index, address=address, prefixlen=16)
    links.link("set", index=index, state="up")


class Network:
    """Make it within a new namespace."""

    def __init__(self, outer):
        self._outer, self._numbers = outer, itertools.count(256)
        with IPRoute() as links:
            # With no address of its own, a bridge takes that of a pod, and changes it when the pod goes.
            links.link("add", ifname="pods", kind="bridge", address="02:00:00:00:00:01")
            _raise_link(links, "pods", NODE_IP)

    @contextmanager
    def outside(self):
        """Moves this thread back to the machine's own network for a while, as to install packages."""
        own = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        try:
            _check(_libc.setns(self._outer, _CLONE_NEWNET))
            yield
        finally:
            _check(_libc.setns(own, _CLONE_NEWNET))
            os.close(own)

    @contextmanager
    def pod(self):
        """Moves this thread into a namespace on the bridge, and yields its address there."""
        number = next(self._numbers)
        name, address = f"pod{number}", f"10.77.{number // 256}.{number % 256}"
        with new_namespace() as node:
            own = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            _check(_libc.setns(node, _CLONE_NEWNET))
            with IPRoute() as links:
                links.link("add", ifname=name, kind="veth", peer={"ifname": "eth0", "net_ns_fd": own})
                links.link("set", ifname=name, master=links.link_lookup(ifname="pods")[0], state="up")
            _check(_libc.setns(own, _CLONE_NEWNET))
            os.close(own)
            with IPRoute() as links:
                _raise_link(links, "eth0", address)
            yield address
