"""The machine that a process runs on: its memory, cores, sockets, clock and terminal."""
