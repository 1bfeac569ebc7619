"""The few operations that a model is made of. `interface` defines them, and each subpackage implements them."""
