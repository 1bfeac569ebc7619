"""`baton gpu-check`: proves the GPU path on this GPU, and then measures it. It runs on a stock PyTorch image too."""
