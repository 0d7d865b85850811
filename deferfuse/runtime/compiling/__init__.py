"""Finds or builds an executable, off the recording thread."""
