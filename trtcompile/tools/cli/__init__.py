"""The `trtcompile` command."""

import argparse
import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import trtcompile
from trtcompile import TrtCompileError
from trtcompile.profiles.input import CORNERS
from trtcompile.tools.cli.building import build
from trtcompile.tools.cli.checking import check
from trtcompile.tools.cli.inspecting import extract, inspect
from trtcompile.tools.cli.setup_check import doctor
from trtcompile.tools.cli.timing import bench

_BUILD_EXAMPLE = """\
A shape is written as 1,3,224 or 1x3x224 or (1, 3, 224). An axis is a size, or MIN:OPT:MAX.
An input that no profile names keeps the range that it was exported with.

example:
  trtcompile build model.pt2 -o model.trtc \\
      --profile decode input_ids=1,1 --profile prefill input_ids=1,2:128:512 \\
      --buckets input_ids:1=64,128,256,512
"""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        for name in getattr(arguments, "imports", ()):
            _import(name)
        arguments.run(arguments)
    except (TrtCompileError, OSError) as error:
        print(f"trtcompile {arguments.command}: {error}", file=sys.stderr)
        return 1
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="trtcompile", description=trtcompile.__doc__)
    parser.add_argument("--version", action="version", version=trtcompile.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(run: Callable[[Any], None], epilog: str | None = None) -> Callable[..., Any]:
        sub = commands.add_parser(
            run.__name__,
            help=run.__doc__,
            description=run.__doc__,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        sub.set_defaults(run=run)
        return sub.add_argument

    model: dict[str, Any] = {
        "type": _saved_model,
        "help": "a file written by save() or `trtcompile build`",
    }
    runtime = {"choices": ("auto", "cpp", "python"), "default": "auto", "help": "(default: auto)"}
    device = {"default": "cuda", "help": "the GPU to use, such as cuda:1"}
    weights = {"metavar": "PATH", "help": "safetensors, for a file that was saved without weights"}
    repeated: dict[str, Any] = {"action": "append", "default": []}
    extended: dict[str, Any] = {"action": "extend", "default": [], "nargs": "+"}
    imports = repeated | {"dest": "imports", "metavar": "MODULE"}
    imports["help"] = "a Python module or file that registers custom ops or converters; repeatable"

    add = command(build, _BUILD_EXAMPLE)
    add("program", type=Path, help="a file written by torch.export.save(), which you trust")
    add("-o", "--output", type=Path, required=True, help="the file to write")
    add(
        "--profile",
        nargs="+",
        metavar=("NAME", "INPUT=SHAPE"),
        help="a profile's name, if any, and shapes; repeatable, in the order of selection",
        **repeated,
    )
    for flag, value, meaning in (
        ("--buckets", "INPUT:AXIS=SIZES", "the sizes that calls are padded to"),
        ("--pad-value", "INPUT=NUMBER", "what fills the padding (default: 0)"),
        ("--multiple-of", "INPUT:AXIS=STEP", "allow only multiples of STEP"),
        ("--shared-dims", "INPUT:AXIS=LABEL", "axes with one label have one size"),
    ):
        add(flag, metavar=value, help=f"{meaning}; repeatable", **extended)
    add(
        "--option",
        metavar="NAME=VALUE",
        help="an option of compile(), such as precision=float16 or cache=false; repeatable",
        **repeated,
    )
    add("--compute-capability", metavar="X.Y", help="a GPU to build for; repeatable", **repeated)
    add("--warmup", action="store_true", help="run on this GPU, and save the compiled kernels too")
    add("--external-data", action="store_true", help="put engines and tensors in a second file")
    add("--no-weights", action="store_true", help="leave them out; needs --option refittable=1")
    add("--import", **imports)

    add = command(inspect)
    add("model", **model)
    add("--json", action="store_true", help="print the file's whole document")

    add = command(check, "The exit status is 0 if every profile has a check and passes it.")
    add("model", **model)
    add("--runtime", **runtime)
    add("--device", **device)
    add("--weights", **weights)
    add("--import", **imports)

    add = command(bench)
    add("model", **model)
    add("--profile", metavar="NAME", help="a name or index; repeatable (default: all)", **repeated)
    add("--at", choices=CORNERS, default="opt", help="the shapes to time (default: opt)")
    add("--runtime", **runtime)
    add("--cuda-graphs", action=argparse.BooleanOptionalAction, help="(default: as saved)")
    add("--device", **device)
    add("--weights", **weights)
    add("--calls", type=_positive, default=200, help="timed calls per profile (default: 200)")
    add("--json", action="store_true", help="print JSON")
    add("--import", **imports)

    add = command(extract)
    add("model", **model)
    add("-o", "--output", type=Path, required=True, help="the folder to write to")

    command(doctor, "The exit status is 0 if some runtime ran an engine on the GPU.")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _saved_model(text: str) -> Path:
    if parts := sorted(Path(text).glob("*.trtc")):  # as in the folder of a generator
        names = " or ".join(map(str, parts))
        raise argparse.ArgumentTypeError(f"{text} is a folder. Give a file, such as {names}")
    return Path(text)


def _import(name: str) -> None:
    folder = ""  # the current one, as `python -m` has it
    if name.endswith(".py") and (path := Path(name)).is_file():
        folder, name = str(path.parent), path.stem
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        importlib.import_module(name)
    except (ImportError, TypeError, ValueError) as error:
        raise TrtCompileError(f"Cannot import {name}: {error}.") from None
