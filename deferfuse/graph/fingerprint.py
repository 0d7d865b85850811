"""Hashing that is equal across processes."""

import xxhash


def fingerprint(description: object) -> int:
    """Hash nested tuples, lists, strings and numbers to a signed 64-bit integer.

    It goes by `repr`, because Python equates 1, 1.0 and True, and hash(-1) with hash(-2).
    """
    unsigned = xxhash.xxh3_64_intdigest(repr(description).encode())
    return unsigned - (unsigned >> 63 << 64)
