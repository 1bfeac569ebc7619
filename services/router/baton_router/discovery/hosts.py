"""A worker over several pods. Its pool is a StatefulSet named NAME-ROLE-xN, in which each N pods are a worker."""

import re
from dataclasses import dataclass

# N has two digits at most, which tells it from the hash in the name of a Deployment's pod.
_POD = re.compile(r"(.+-(?:prefill|decode)-x([1-9]\d?))-(\d+)")


@dataclass(frozen=True)
class Host:
    node_rank: int
    first: str
    """The name of its worker's pod with the node rank 0, which takes the requests."""


def pool_name(name: str, role: str, nnodes: int) -> str:
    return f"{name}-{role}" + f"-x{nnodes}" * (nnodes > 1)


def host_of(pod: str) -> Host:
    """Any other pod is a worker by itself."""
    if not (match := _POD.fullmatch(pod)):
        return Host(0, pod)
    node_rank = int(match[3]) % int(match[2])
    return Host(node_rank, f"{match[1]}-{int(match[3]) - node_rank}")
