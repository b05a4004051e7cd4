"""Reads the options and shapes of `trtcompile build`, as people type them."""

import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from trtcompile import TrtCompileError
from trtcompile.options import Options
from trtcompile.profiles.input import Range

_WORDS = {"true": True, "false": False, "none": None}
_SWITCHES = {"1": True, "yes": True, "on": True, "0": False, "no": False, "off": False}
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn"}


def assignments(words: Iterable[str], what: str) -> dict[str, str]:
    """Each `NAME=VALUE`. The shell splits `x=1, 3` in two, so a value takes the words after it."""
    found: dict[str, str] = {}
    for word in words:
        name, equals, value = word.rpartition("=")
        if found and not equals:
            found[next(reversed(found))] += f" {word}"
        elif not name:
            raise TrtCompileError(f"{what} expects NAME=VALUE, but got {word!r}.")
        elif name in found:
            raise TrtCompileError(f"{what} gives {name!r} twice. Keep one.")
        else:
            found[name] = value
    return found


def options(texts: Sequence[str]) -> dict[str, Any]:
    if lone := [text for text in texts if "=" not in text]:
        raise TrtCompileError(f"--option expects NAME=VALUE, but got {lone[0]!r}.")
    return {name: _option(name, text) for name, text in assignments(texts, "--option").items()}


def capabilities(text: str) -> list[str]:
    """Of `8.6,8.9`, `sm_89` or `["8.9"]`."""
    return [re.sub(r"^(?:sm_?)?(\d+)(\d)$", r"\1.\2", name) for name in _names(text)]


def shapes(words: Iterable[str], what: str) -> dict[str, list[Range]]:
    """By input. One word may give several, as in `x=1,3,y=4`."""
    between = re.compile(r"(?<=[\d)\]])[\s,]+(?=[A-Za-z_][^\s,=]*=)")
    given = assignments((part for word in words for part in between.split(word)), what)
    return {name: _shape(name, text) for name, text in given.items()}


def _shape(name: str, text: str) -> list[Range]:
    axes = []
    for axis in _items(text):
        sizes = axis.split(":")
        if len(sizes) not in (1, 3) or not all(map(str.isdecimal, sizes)):
            raise TrtCompileError(f"In {name}={text}, {axis!r} is neither a size nor MIN:OPT:MAX.")
        axes.append(sized := Range(*map(int, sizes * (3 // len(sizes)))))
        if not sized.min <= sized.opt <= sized.max:
            raise TrtCompileError(f"In {name}={text}, {axis!r} is not in the order MIN:OPT:MAX.")
    return axes


def input_keywords(arguments: Any) -> dict[str, dict[str, Any]]:
    """By input, the further keywords of its `Input`. `Input` itself checks their values."""
    found: dict[str, dict[str, Any]] = {}
    for keyword, parse in (
        ("buckets", lambda text: list(map(_value, _items(text)))),
        ("multiple_of", _value),
        ("shared_dims", str),
    ):
        flag = f"--{keyword.replace('_', '-')}"
        for place, text in assignments(getattr(arguments, keyword), flag).items():
            if not (match := re.fullmatch(r"(.+):(-?\d+)", place)):
                raise TrtCompileError(f"{flag} expects INPUT:AXIS=..., as in {place}:0={text}.")
            found.setdefault(match[1], {}).setdefault(keyword, {})[int(match[2])] = parse(text)
    for name, text in assignments(arguments.pad_value, "--pad-value").items():
        found.setdefault(name, {})["pad_value"] = _value(text)
    return found


def _items(text: str) -> list[str]:
    """Of `1,3`, `1x3`, `(1, 3)`, `[3]` or `(3,)`."""
    if (text := text.strip())[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1].strip()
    return re.split(r"\s*[,xX]\s*|\s+", text.removesuffix(",")) if text else []


def _names(text: str) -> list[str]:
    """Of `a,b`, `[a, b]` or `["a", "b"]`."""
    names = (name.strip(" '\"") for name in text.strip("[]() ").split(","))
    return [name for name in names if name]


def _value(text: str) -> Any:
    """JSON, a word or a number of Python's, or else the text."""
    for parse in (json.loads, float):
        with contextlib.suppress(ValueError):
            return parse(text)
    return _WORDS.get(text.lower(), text)


def _option(name: str, text: str) -> Any:
    if name in ("cache_dir", "debug_dir"):
        return text
    if name == "compute_capabilities":
        return capabilities(text)
    if name in ("torch_executed_ops", "unquantized_modules"):
        return _names(text)
    dtype = vars(torch).get(_DTYPES.get(text.lower(), text.removeprefix("torch.")))
    if isinstance(dtype, torch.dtype):
        return dtype
    # Only the option knows whether 1 is a number or a switch, and whether "none" is a string.
    readings = [_value(text), _SWITCHES.get(text.lower(), text)]
    if isinstance(readings[0], float) and readings[0].is_integer():  # such as 1e9
        readings.append(int(readings[0]))
    for reading in readings:
        with contextlib.suppress(TrtCompileError):
            Options.parse({name: reading})
            return reading
    return readings[0]
