"""CPU tensors inside `with defer_and_fuse():`."""
