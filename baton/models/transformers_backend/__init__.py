"""Runs Transformers' own model code over Baton's paged attention and kernels."""
