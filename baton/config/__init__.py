"""Settings, each declared once. Nothing here imports torch."""
