"""A function whose Python runs once, and whose ops are from then on recorded as one."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from deferfuse.compat.torch_internals import Key, storage_id
from deferfuse.frontends.dynamo.capture import Capture, Numbers
from deferfuse.frontends.dynamo.nodes import is_on_device
from deferfuse.frontends.dynamo.segments import Bundled, Refused
from deferfuse.ops import schemas
from deferfuse.record.operators import Operator, Values, tensors_in


class _Finding(Capture):
    """It takes any tensor that it has not met as another input."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__(tensors, [], 0)
        self.found: list[Tensor] = []
        self._met = {*map(storage_id, tensors)}

    def _dispatch(self, operator: Operator, values: Values, numbers: Numbers) -> Any:
        op = operator.op
        if (
            op.namespace != "aten"
            and not operator.lowering
            and schemas.has_kernel(op, "PrivateUse1")
        ):
            return self._within(operator.call_kernel, Key.PrivateUse1, values)
        for tensor in filter(is_on_device, tensors_in(values)):
            if storage_id(tensor) not in self._met:
                self._met.add(storage_id(tensor))
                self.found.append(tensor)
                self.add_input(tensor)
        result = super()._dispatch(operator, values, numbers)
        self._met.update(map(storage_id, filter(is_on_device, tensors_in(result))))
        return result


_Captured = tuple[_Finding, Sequence[Tensor]]  # with the function's results


class Frozen(Bundled):
    """The function may use other tensors than its arguments, and write to them.

    It must call the same ops on the same ones each time, and keep no tensor that it makes.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], *arguments: Tensor) -> None:
        """Raises Refused if it does more than call ops, as when it reads a value."""
        super().__init__()
        self._function, self._count = function, len(arguments)
        self._unplanned: _Captured | None = self._capture(arguments)
        self._others = self._unplanned[0].found

    def _capture(self, tensors: Sequence[Tensor]) -> _Captured:
        capture = _Finding(tensors)
        try:
            with capture.recording():
                return capture, self._function(*capture.inputs[: self._count])
        # Whatever went wrong, the function by itself then gives the right result or error.
        except Exception as error:
            raise Refused(None, error) from error

    def plan(self, lists: Values) -> Any:
        capture, results = self._unplanned or self._capture(lists[0])
        self._unplanned = None
        if len(capture.inputs) != len(lists[0]):
            raise Refused(None, "it now uses other tensors than at first")
        return self._plan_of(capture, results)

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        return self._call([[*arguments, *self._others], [], [], []])
