"""Runs lowerings on arrays that are padded to a bound, with true sizes known only at run time."""
