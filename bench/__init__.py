"""The project's yardstick: `python -m bench`."""
