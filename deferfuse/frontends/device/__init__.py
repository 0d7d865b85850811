"""Tensors on the `tpu` device."""
