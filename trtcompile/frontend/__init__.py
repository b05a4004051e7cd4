"""Entry points: modules, exported programs and the torch.compile backend."""
