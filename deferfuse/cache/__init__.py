"""The cache key and the tiers that hold executables."""
