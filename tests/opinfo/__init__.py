"""PyTorch's OpInfo samples, run on the CPU and on the device: `python -m tests.opinfo --help`."""
