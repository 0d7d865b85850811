import random

_WORDS = ("the", "a", "river", "city", "old", "green", "runs", "sees", "under", "near", "slowly")


def texts(count, longest, seed):
    chance = random.Random(seed)
    lengths = [chance.randint(2, longest) for _ in range(count)]
    return ["".join(f" {word}" for word in chance.choices(_WORDS, k=each)) for each in lengths]
