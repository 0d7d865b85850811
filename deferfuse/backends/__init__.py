"""A `Backend` for each platform, and the PjRt client that they share."""
