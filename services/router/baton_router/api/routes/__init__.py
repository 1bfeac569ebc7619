"""One file for each API that the router speaks."""
