"""Compiling for chips that are not here."""
