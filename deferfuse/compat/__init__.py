"""Every private name of PyTorch and JAX that deferfuse uses, and every patch of a library."""
