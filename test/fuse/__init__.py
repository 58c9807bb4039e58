"""`fuse`, against `torch.vmap`."""
