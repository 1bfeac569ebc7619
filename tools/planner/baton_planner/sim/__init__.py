"""A fleet in simulated time. Only steps, the store and the wire are models; what decides is the real code."""
