"""Why a tape asks whether to cut, and why a region is cut. csrc/tape.h mirrors the cues.

A tape makes a *token* of each op: a word that is equal for ops that do the same thing at the same
place in a loop. It hashes the plan and how many ops ago each operand was last touched. Its lowest
bit says whether the op is part of a forward or backward pass.
"""

import enum

FIRST_CHECKPOINT = 128


class Cue(enum.IntEnum):
    CHECKPOINT = 1  # the region has reached the length that was asked for
    ARRIVED = 2  # all the expected tokens came
    DIVERGED = 3  # another token came
    NEW_STEP = 4  # a forward pass begins after a backward pass
    FULL = 5  # the pending ops keep too much memory alive
    BUNDLE = 6  # a compiled graph follows another
    LEFTOVERS = 7  # a forward pass begins, and small results from before its batch are pending
    BEGUN = 8  # the policy asked to hear of the next op


class Reason(enum.Enum):
    """`label` is its key in `stats()`. Unless it `waits`, the host may outrun the launch."""

    READ = "read", True, "the host read a value"
    SYNCHRONIZE = "synchronize", True, "synchronize was called"
    OPTIMIZER_STEP = "optimizer step", False, "an optimizer step ended"
    FORWARD = "forward", False, "a long forward pass ended, in a step whose collectives fuse"
    BACKWARD = "backward", False, "a large or long backward pass ended"
    CHECK = "check", True, "the host waited for this line's check, which only the device can make"
    TRAINING_STEP = "training step", False, "a forward pass began after a backward pass"
    LEFTOVERS = "leftovers", False, "a few small results were left from before a training step"
    REPEAT = "repeat", False, "the ops repeat here"
    LOOP_EXIT = "loop exit", False, "a repeating run of ops ended"
    LENGTH = "length", False, "the region reached its greatest length"
    MEMORY = "memory", True, "pending ops held too much uploaded data"
    FALLBACK = "fallback", True, "an op had to run on the CPU"
    COLLECTIVE = (
        "collective",
        True,
        "a collective needed a module of its own, or a fused one began or ended",
    )
    EVENT = "event", True, "an event was timed or waited for"
    THREAD = "thread", False, "another thread needed its values, or took over from one that ended"
    BLOCK_EXIT = "block exit", True, "a defer_and_fuse block ended"
    RESTLESS = "restless", True, "regions from here kept changing, so this one ran in pieces"
    SLIGHT = "slight", True, "it was one of many small regions, so ATen ran it with no compile"
    SPRAWLING = "sprawling", True, "its few ops had hundreds of sizes, so it ran in pieces"
    BY_LAYERS = "layers", True, "it was too long to compile whole, so it ran layer by layer"
    STRICT = "strict", True, "Strict mode launches each op"
    DEBUG = "debug", True, "Debug mode launches each op"

    __hash__ = object.__hash__  # an Enum's own is written in Python, and each cut is counted

    def __init__(self, label: str, waits: bool, description: str) -> None:
        self.label, self.waits, self.description = label, waits, description
        # Finding the user's line for each op would cost as much as its launch.
        self.has_line = label not in ("strict", "debug", "check")
