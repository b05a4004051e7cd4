"""Says whether the C++ library can run a saved model. It mirrors runtime_cpp/src/model/."""

from collections.abc import Iterator
from typing import Any

from trtcompile.profiles.formula import OPERATORS

#: These need no kernel: a view moves an address, and the rest are copies.
OPS = {
    f"aten::{name}"
    for name in (
        *("alias", "clone", "copy_", "detach", "flatten.using_ints", "permute", "reshape"),
        *("select.int", "slice.Tensor", "squeeze.dim", "t", "transpose.int", "unsqueeze"),
    )
}
_DTYPES = {
    *(None, "bool", "int8", "uint8", "int32", "int64"),
    *("float8_e4m3fn", "float16", "bfloat16", "float32"),
}
_MAX_RANK = 8


def needs_torch(document: Any) -> list[str]:
    """The ops and the kinds of tensor for which it needs PyTorch."""
    return list(dict.fromkeys(_obstacles(document)))


def _obstacles(document: Any) -> Iterator[str]:
    if document.get("weights", {}).get("absent"):
        yield "the weights that it was saved without"
    for variant in document.get("variants") or [document]:
        for step in variant["program"]["steps"]:
            name = step.get("name")
            has_keywords = step.get("kwargs") and name != "aten::clone"
            if step["kind"] == "operator" and (name not in OPS or has_keywords):
                yield name
            if step["kind"] == "function" and name not in (*OPERATORS, "getitem"):
                yield name
            if tensor := step.get("tensor"):
                yield from _of_tensor(tensor["dtype"], tensor["shape"])
    for spec in document["table"]["inputs"]:
        yield from _of_tensor(spec["dtype"], spec["ranges"][0])
    for buffer in document["state"]:
        yield from _of_tensor(buffer["tensor"]["dtype"], buffer["tensor"]["shape"])


def _of_tensor(dtype: str | None, axes: list[Any]) -> Iterator[str]:
    if dtype not in _DTYPES:
        yield f"a {dtype} tensor"
    if len(axes) > _MAX_RANK:
        yield f"a tensor of rank {len(axes)}"
