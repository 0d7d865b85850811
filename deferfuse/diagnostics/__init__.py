"""Counts, explanations, and what a TPU would make of a program."""
