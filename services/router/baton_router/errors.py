"""Why a sound request may not be served."""

from enum import StrEnum


class Cause(StrEnum):
    """Why a leg was cut short."""

    CRASH = "crash"
    FREEZE = "freeze"
    DRAIN = "drain"
    FAILURE = "failure"
    ISOLATION = "isolation"
    REBALANCE = "rebalance"
    SLOW_CLIENT = "slow_client"


class Unavailable(Exception):
    """No worker can take it now."""


class Overloaded(Exception):
    def __str__(self) -> str:
        return "The server's queue is full; try again shortly."


class GenerationFailed(Exception):
    """The fleet could not finish it."""
