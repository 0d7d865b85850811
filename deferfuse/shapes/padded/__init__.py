"""Runs lowerings on arrays that are padded to a bound."""
