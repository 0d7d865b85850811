"""What a tape notes of each op for repeat detection. csrc/tape.h mirrors it.

A token is a word that is equal for ops that do the same thing at the same place in a loop. It
hashes the plan and how many ops ago each operand was last touched, up to REACH. Its lowest bit
says whether the op is part of a forward or backward pass.
"""

import enum

FIRST_CHECKPOINT = 128
REACH = 64


class Cue(enum.IntEnum):
    """Why a tape asks whether to cut before an op."""

    CHECKPOINT = 1  # the region has reached the length that was asked for
    ARRIVED = 2  # all the expected tokens came
    DIVERGED = 3  # another token came
    NEW_STEP = 4  # a forward pass begins after a backward pass
