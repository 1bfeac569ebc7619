"""Small models that guess tokens from a model's hidden states, for speculative decoding."""
