"""`trtcompile build`: from an exported program and profiles given as text to a saved model."""

import warnings
from pathlib import Path
from typing import Any

import torch

import trtcompile
from trtcompile import Input, TrtCompileError
from trtcompile.options import Options
from trtcompile.profiles.input import CORNERS, Range
from trtcompile.profiles.table import InputSpec
from trtcompile.tools.cli import parsing
from trtcompile.tools.cli.terminal import silenced
from trtcompile.torch_internals import pytree

#: A name, and the axes of the inputs that it gives.
_Profile = tuple[str | None, dict[str, list[Range]]]


def build(arguments: Any) -> None:
    """Compile an exported program (.pt2) to a saved model."""
    options = parsing.options(arguments.option)
    if arguments.compute_capability:
        options["compute_capabilities"] = parsing.capabilities(
            ",".join(arguments.compute_capability)
        )
    settings = Options.parse(options)
    profiles, keywords = list(map(_profile, arguments.profile)), parsing.input_keywords(arguments)
    if arguments.no_weights and not (torch.cuda.is_available() and settings.refittable):
        raise TrtCompileError("--no-weights needs a GPU, and --option refittable=true.")
    if arguments.warmup and not torch.cuda.is_available():
        raise TrtCompileError("--warmup needs a GPU, and torch finds none.")
    if not arguments.output.parent.is_dir():
        raise TrtCompileError(f"There is no folder {arguments.output.parent} to write to.")
    if all(path.exists() for path in (arguments.program, arguments.output)):
        if arguments.output.samefile(arguments.program):
            raise TrtCompileError(f"{arguments.output} is the input. Give -o another name.")
        if arguments.output.is_dir():
            raise TrtCompileError(f"{arguments.output} is a folder. Give -o the name of a file.")
    program = _read_program(arguments.program)
    args, kwargs = None, None
    if profiles or keywords:
        args, kwargs = _declare(program, profiles or [(None, {})], keywords)
    with silenced("trtcompile.frontend.compile"):  # a dry run's report is printed below
        module = trtcompile.compile(program, args, kwarg_inputs=kwargs, **options)
    if arguments.warmup:
        (module if module.placement.device.type == "cuda" else module.cuda()).warmup()
    print(module.report)
    if not options.get("dryrun"):
        trtcompile.save(
            module,
            arguments.output,
            external_data=arguments.external_data,
            weights=not arguments.no_weights,
        )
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
            cause = cause.partition(". Please check the warnings")[0]  # which are silenced
            raise TrtCompileError(
                f"torch {torch.__version__} cannot load {path} as an exported program ({cause}). "
                "Write it with torch.export.save(), and --import what defines its custom ops."
            ) from None


def _profile(words: list[str]) -> _Profile:
    name, *shapes = words
    if "=" in name:
        return None, parsing.shapes(words, "--profile")
    if not shapes:
        raise TrtCompileError(f"--profile {name} must be followed by INPUT=SHAPE.")
    return name, parsing.shapes(shapes, f"--profile {name}")


def _declare(program: Any, profiles: list[_Profile], keywords: dict[str, dict[str, Any]]) -> Any:
    """The `inputs` and `kwarg_inputs` that stand for these profiles."""
    from trtcompile.frontend.exported import as_traced, own_range

    traced = dict(as_traced(program).leaves)
    variables = [name for name, x in traced.items() if isinstance(x, torch.Tensor | torch.SymInt)]
    named = {name for _, shapes in profiles for name in shapes} | keywords.keys()
    if unknown := sorted(named - set(variables)):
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
            if name in keywords or any(len(axes) != 1 for axes in ranges):
                raise TrtCompileError(f"input {name!r} is an int. Give it only a size or a range.")
            traced[name] = InputSpec(name, None, tuple(ranges))
            continue
        declared = [
            {"name": title} | {f"{k}_shape": [getattr(r, k) for r in axes] for k in CORNERS}
            for (title, _), axes in zip(profiles, ranges, strict=True)
        ]
        traced[name] = Input(profiles=declared, dtype=value.dtype, **keywords.get(name, {}))
    return pytree.tree_unflatten(traced.values(), program.call_spec.in_spec)
