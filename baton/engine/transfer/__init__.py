"""Moves the bytes of KV blocks: between a rank's pool, its peers' pools and the store. docs/handoff.md has the design.

Every call here may block, so the connector makes them on threads beside the step's.
"""
