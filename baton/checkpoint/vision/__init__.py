"""How a model takes images: their files, what Transformers' processor makes of them, and their tokens."""
