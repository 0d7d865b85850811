"""Plans, regions and programs as plain data. Imports neither torch nor jax."""
