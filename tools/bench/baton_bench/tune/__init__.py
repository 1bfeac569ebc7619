"""`baton bench tune`."""
