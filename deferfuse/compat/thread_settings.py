"""Settings of one thread that also hold in the backward passes that it starts."""

import torch


class ThreadSetting:
    """A number that is not negative, or None. csrc/signature.h reads it by its key.

    PyTorch carries its thread-local Python objects to autograd's threads.
    """

    def __init__(self, key: str) -> None:
        self._key = key

    def get(self) -> int | None:
        if not torch._C._is_key_in_tls(self._key):
            return None
        value = int(torch._C._get_obj_in_tls(self._key))
        return None if value < 0 else value

    def set(self, value: int | None) -> None:
        # The shim looks the key up for every op, and that is quickest when there is none.
        if value is None and hasattr(torch._C, "_remove_obj_from_tls"):
            torch._C._remove_obj_from_tls(self._key)
        else:
            torch._C._stash_obj_in_tls(self._key, -1 if value is None else value)
