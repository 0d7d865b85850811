"""Buffers, executables and collectives, on whichever platform is open."""
