"""Moves KV between an engine, its peers and a store, on threads beside the step's.

The scheduler's side decides what moves and says so in a `ConnectorMeta`; the worker's side moves it.
"""
