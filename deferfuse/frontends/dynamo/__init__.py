"""The graphs of `torch.compile`."""
