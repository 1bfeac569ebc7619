"""A request's way from its admission to its last leg."""
