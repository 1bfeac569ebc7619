"""One file for each family, written over `baton.layers`. `baton.checkpoint.registry` lists them."""
