"""One engine over several devices, with a process for each.

Rank 0 is the engine's own process, and alone has the scheduler and the sampler. It sends the others each step's inputs,
and all run their share of the model. They exchange only tensors and JSON.
"""
