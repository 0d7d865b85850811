"""Decides what a region runs, returns and donates."""
