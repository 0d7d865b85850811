"""Models from transformers, forward and backward, against the CPU."""
