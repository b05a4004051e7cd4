"""`trtcompile build`: from an exported program and profiles given as text to a saved model."""

import contextlib
import json
import warnings
from pathlib import Path
from typing import Any

import torch

import trtcompile
from trtcompile import Input, TrtCompileError
from trtcompile.options import Options
from trtcompile.profiles.input import CORNERS, Range
from trtcompile.profiles.table import InputSpec
from trtcompile.tools.cli.terminal import silenced
from trtcompile.torch_internals import pytree


def build(arguments: Any) -> None:
    """Compile an exported program (.pt2) to a saved model."""
    options = {name: _option(name, text) for name, text in map(_assignment, arguments.option)}
    if arguments.compute_capability:
        options["compute_capabilities"] = arguments.compute_capability
    Options.parse(options)
    profiles = [(name, dict(map(_shape, shapes))) for name, *shapes in arguments.profile]
    if malformed := [name for name, shapes in profiles if "=" in name or not shapes]:
        raise TrtCompileError(f"--profile {malformed[0]} must be a name, followed by INPUT=SHAPE.")
    if arguments.warmup and not torch.cuda.is_available():
        raise TrtCompileError("--warmup needs a GPU, and torch finds none.")
    if not arguments.output.parent.is_dir():
        raise TrtCompileError(f"There is no folder {arguments.output.parent} to write to.")
    program = _read_program(arguments.program)
    args, kwargs = _declare(program, profiles) if profiles else (None, None)
    with silenced("trtcompile.frontend.compile"):  # a dry run's report is printed below
        module = trtcompile.compile(program, args, kwarg_inputs=kwargs, **options)
    if arguments.warmup:
        (module if module.placement.device.type == "cuda" else module.cuda()).warmup()
    print(module.report)
    if not options.get("dryrun"):
        trtcompile.save(module, arguments.output, external_data=arguments.external_data)
        print(f"\nWrote {arguments.output}")


def _read_program(path: Path) -> torch.export.ExportedProgram:
    if not path.is_file():
        raise TrtCompileError(f"There is no file {path}.")
    with path.open("rb") as file, silenced("torch.export"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return torch.export.load(file)
        except Exception as error:  # torch has no one kind for a bad file
            cause = str(error.__context__ or error).partition("\n")[0]
            raise TrtCompileError(
                f"torch {torch.__version__} cannot load {path} as an exported program ({cause}). "
                "Write it with torch.export.save(), and --import what defines its custom ops."
            ) from None


def _declare(program: Any, profiles: list[tuple[str, dict[str, list[Range]]]]) -> Any:
    """The `inputs` and `kwarg_inputs` that stand for these profiles."""
    from trtcompile.frontend.exported import as_traced, own_range

    traced = dict(as_traced(program).leaves)
    variables = [name for name, x in traced.items() if isinstance(x, torch.Tensor | torch.SymInt)]
    if unknown := sorted({name for _, shapes in profiles for name in shapes} - set(variables)):
        raise TrtCompileError(
            f"The program has no input {unknown[0]!r}, only {', '.join(variables)}."
        )
    for name in variables:
        value = traced[name]
        ranges = [
            tuple(shapes[name]) if name in shapes else own_range(program, name, value).ranges[0]
            for _, shapes in profiles
        ]
        if isinstance(value, torch.SymInt):
            if any(len(axes) != 1 for axes in ranges):
                raise TrtCompileError(f"input {name!r} is an int. Give it one size or range.")
            traced[name] = InputSpec(name, None, tuple(ranges))
            continue
        declared = [
            {"name": title} | {f"{k}_shape": [getattr(r, k) for r in axes] for k in CORNERS}
            for (title, _), axes in zip(profiles, ranges, strict=True)
        ]
        traced[name] = Input(profiles=declared, dtype=value.dtype)
    return pytree.tree_unflatten(traced.values(), program.call_spec.in_spec)


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.rpartition("=")
    if not (name and equals):
        raise TrtCompileError(f"Expected NAME=VALUE, but got {text!r}.")
    return name, value


def _option(name: str, text: str) -> Any:
    """JSON, the name of a dtype, a list with commas where the option is one, or else a string."""
    with contextlib.suppress(ValueError):
        if name not in ("compute_capabilities", "cache_dir", "debug_dir"):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    if name in ("compute_capabilities", "torch_executed_ops"):
        return text.split(",")
    dtype = vars(torch).get(text.removeprefix("torch."))
    return dtype if isinstance(dtype, torch.dtype) else text


def _shape(text: str) -> tuple[str, list[Range]]:
    name, shape = _assignment(text)
    axes = []
    for axis in shape.split(",") if shape else ():
        sizes = axis.split(":")
        if len(sizes) not in (1, 3) or not all(map(str.isdecimal, sizes)):
            raise TrtCompileError(f"In {text}, {axis!r} is neither a size nor MIN:OPT:MAX.")
        axes.append(sized := Range(*map(int, sizes * (3 // len(sizes)))))
        if not sized.min <= sized.opt <= sized.max:
            raise TrtCompileError(f"In {text}, {axis!r} is not in the order MIN:OPT:MAX.")
    return name, axes
