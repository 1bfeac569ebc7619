"""The client that sends a workload to any OpenAI-compatible server."""
