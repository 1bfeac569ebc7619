"""`baton plan`: finds a fleet for a workload by simulating the real scheduler, placement and autoscaler."""
