"""`baton bench latency`: what a step must do, what it takes, and the profile that is fitted to that."""
