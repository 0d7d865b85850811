"""Ops that combine, order or search the elements along an axis."""
