"""Ops over whole lists of tensors, and across ranks."""
