"""Runs an engine's steps: in its own process, or with a process for each of several devices.

Rank 0 is the engine's own process, and alone has the scheduler and the sampler. It sends the others each step's inputs,
and all run their share of the model. They exchange only tensors and JSON.
"""
