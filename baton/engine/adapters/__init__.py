"""LoRA adapters: those that an engine knows, and those that are on its device."""
