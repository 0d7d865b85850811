"""Decides what each op call means, and appends it to a region."""
