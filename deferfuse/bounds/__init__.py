"""Finds which sizes of a program vary, how they depend on each other, and what to pad them to."""
