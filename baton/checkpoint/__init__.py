"""A model's files and what its config says. Nothing here imports torch."""
