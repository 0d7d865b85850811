"""Compiles every lowering with the TPU compiler: `python -m tests.lowerings`."""
