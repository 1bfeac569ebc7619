"""`baton bench`: workloads, the load generator, and their reports."""
