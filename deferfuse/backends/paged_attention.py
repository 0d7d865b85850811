"""Paged attention as one primitive, which a platform's library may lower in place of `plain`."""

from typing import Any

from deferfuse.compat.jax_internals import core, mlir


def _lower(context: Any, *operands: Any, plain: Any, **settings: Any) -> Any:
    return mlir.lower_fun(plain, multiple_results=False)(context, *operands, **settings)


PRIMITIVE = core.Primitive("paged_attention")
PRIMITIVE.def_abstract_eval(lambda query, *others, **settings: query)
mlir.register_lowering(PRIMITIVE, _lower)
