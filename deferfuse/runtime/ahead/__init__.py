"""Foresees the next round of a region, so that it can start before it has been recorded."""
