"""From logits to tokens, within a request's parameters and its grammar."""
