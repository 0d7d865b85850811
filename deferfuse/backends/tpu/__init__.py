"""The TPU: its chips and slices, its kernels, and its compiler where there is no chip."""
