"""Turns regions into launches. Owns the threads and the locks."""
