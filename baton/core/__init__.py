"""Plain types, hashes and facts of the machine that every part shares. Nothing here imports torch."""
