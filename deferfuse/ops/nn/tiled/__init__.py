"""Attention that holds its scores one tile at a time."""
