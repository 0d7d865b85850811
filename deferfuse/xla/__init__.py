"""PjRt: the client, compiling and buffers. The only user of private jax and jaxlib names."""
