"""Turns a call that has not been met into a plan, or into the error that the CPU would raise."""
