"""Matrix products, factorizations and transforms."""
