"""Moves KV between an engine and a store, without ever making a step wait for the store.

The scheduler's side decides what moves and says so in a `ConnectorMeta`; the worker's side moves it.
"""
