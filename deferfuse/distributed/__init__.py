"""The `tpu_dist` process group."""
