"""The models and adapters that this router serves, and which of them a request is for."""
