"""Ops that make, pick and move elements without computing with them."""
