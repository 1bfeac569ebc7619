"""The router's view of its workers, and its streams to them."""
