"""From the counts that were decided to how many workers each pool starts, and which of them change their role."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from baton_router.scaling.config import ROLES
from baton_router.scaling.snapshot import Counts


@dataclass(frozen=True)
class Member:
    """A worker that is ready."""

    name: str
    first_role: str
    role: str


def present_counts(replicas: Counts, members: Sequence[Member]) -> Counts:
    """`replicas` are by first role, which is the role of every worker that is still starting."""
    counts = Counter(replicas)
    for role in ROLES:
        for member in [each for each in members if each.first_role == role != each.role][: replicas[role]]:
            counts.update({role: -1, member.role: 1})
    return {role: counts[role] for role in ROLES}


def choose_replicas(wanted: Counts, replicas: Counts) -> Counts:
    """Only a change of the total starts or stops a worker. It brings the first roles nearer to the wanted ones."""
    replicas, total = dict(replicas), sum(wanted.values())
    while change := total - sum(replicas.values()):
        lacking = {role: wanted[role] - replicas[role] for role in ROLES}
        replicas[(max if change > 0 else min)(ROLES, key=lacking.__getitem__)] += 1 if change > 0 else -1
    return replicas


def choose_roles(wanted: Counts, replicas: Counts, members: Sequence[Member]) -> dict[str, str]:
    """The role of each worker that stays, by name. `members` come emptiest first, and so leave or change first."""
    roles: dict[str, str] = {}
    for first_role, other in (ROLES, ROLES[::-1]):
        own = [each for each in members if each.first_role == first_role]
        own = own[max(0, len(own) - replicas[first_role]) :]
        # Those that have changed already stay so. And a pool's last worker is not taken while its others start.
        lent = sorted(own, key=lambda each: each.role == first_role)[
            : max(0, replicas[first_role] - wanted[first_role])
        ]
        lent = lent[: len(own) - 1] if wanted[first_role] and len(lent) == len(own) else lent
        roles |= {each.name: other if each in lent else first_role for each in own}
    return roles
