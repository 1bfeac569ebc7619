"""Latent attention (MLA) and its sparse indexer, over the reference's `LatentPool`."""
