"""Sizes that vary: finds them, chooses their bounds, and runs programs padded."""
