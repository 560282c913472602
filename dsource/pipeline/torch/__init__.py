"""The frontend for PyTorch's DataLoader: `graph` reads its stages, and `loader` copies it."""
