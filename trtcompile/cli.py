"""The `trtcompile` command. Each subcommand imports what it needs, so `doctor` always starts."""

import argparse
import contextlib
import importlib
import itertools
import json
import logging
import platform
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree

import trtcompile
from trtcompile import Input, TrtCompileError
from trtcompile.profiles.input import Range
from trtcompile.profiles.table import InputSpec

_BUILD_EXAMPLE = """\
A shape lists its axes with commas. An axis is a size, or MIN:OPT:MAX.
An input that no profile names keeps the range that it was exported with.

example:
  trtcompile build model.pt2 -o model.trtc \\
      --profile decode input_ids=1,1 --profile prefill input_ids=1,2:128:512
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
            run.__name__.lstrip("_"),
            help=run.__doc__,
            description=run.__doc__,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        sub.set_defaults(run=run)
        return sub.add_argument

    model: dict[str, Any] = {"type": Path, "help": "a file written by save() or `trtcompile build`"}
    repeated: dict[str, Any] = {"action": "append", "default": []}
    imports = repeated | {"dest": "imports", "metavar": "MODULE"}
    imports["help"] = "a Python module that registers custom ops or converters; repeatable"

    add = command(_build, _BUILD_EXAMPLE)
    add("program", type=Path, help="a file written by torch.export.save(), which you trust")
    add("-o", "--output", type=Path, required=True, help="the file to write")
    add(
        "--profile",
        nargs="+",
        metavar=("NAME", "INPUT=SHAPE"),
        help="a profile's name and shapes; repeatable, in the order of selection",
        **repeated,
    )
    add(
        "--option",
        metavar="NAME=VALUE",
        help="an option of compile(), such as precision=float16 or cache=false; repeatable",
        **repeated,
    )
    add("--compute-capability", metavar="X.Y", help="a GPU to build for; repeatable", **repeated)
    add("--warmup", action="store_true", help="run on this GPU, and save the compiled kernels too")
    add("--external-data", action="store_true", help="put engines and tensors in a second file")
    add("--import", **imports)

    add = command(_inspect)
    add("model", **model)
    add("--json", action="store_true", help="print the file's whole document")

    add = command(_bench)
    add("model", **model)
    add("--profile", metavar="NAME", help="a name or index; repeatable (default: all)", **repeated)
    add("--at", choices=Range._fields, default="opt", help="the shapes to time (default: opt)")
    add("--runtime", choices=("auto", "cpp", "python"), default="auto", help="(default: auto)")
    add("--cuda-graphs", action=argparse.BooleanOptionalAction, help="(default: as saved)")
    add("--device", default="cuda", help="the GPU to use, such as cuda:1")
    add("--calls", type=_positive, default=200, help="timed calls per profile (default: 200)")
    add("--json", action="store_true", help="print JSON")
    add("--import", **imports)

    add = command(_extract)
    add("model", **model)
    add("-o", "--output", type=Path, required=True, help="the folder to write to")

    command(_doctor, "The exit status is 0 if some runtime ran an engine on the GPU.")
    return parser


def _build(arguments: Any) -> None:
    """Compile an exported program (.pt2) to a saved model."""
    from trtcompile.options import Options

    options = {name: _option(name, text) for name, text in map(_assignment, arguments.option)}
    if arguments.compute_capability:
        options["compute_capabilities"] = arguments.compute_capability
    Options.parse(options)
    profiles = [(name, dict(map(_shape, shapes))) for name, *shapes in arguments.profile]
    for name in (name for name, shapes in profiles if "=" in name or not shapes):
        raise TrtCompileError(f"--profile {name} must be a name, followed by INPUT=SHAPE.")
    if arguments.warmup and not torch.cuda.is_available():
        raise TrtCompileError("--warmup needs a GPU, and torch finds none.")
    if not arguments.output.parent.is_dir():
        raise TrtCompileError(f"There is no folder {arguments.output.parent} to write to.")
    program = _read_program(arguments.program)
    args, kwargs = _declare(program, profiles) if profiles else (None, None)
    with _silenced("trtcompile.frontend.compile"):  # a dry run's report is printed below
        module = trtcompile.compile(program, args, kwarg_inputs=kwargs, **options)
    if arguments.warmup:
        (module if module._placement.device.type == "cuda" else module.cuda()).warmup()
    print(module.report)
    if not options.get("dryrun"):
        trtcompile.save(module, arguments.output, external_data=arguments.external_data)
        print(f"\nWrote {arguments.output}")


def _inspect(arguments: Any) -> None:
    """Check a saved model for damage, and show its profiles and engines."""
    from trtcompile.storage import container, saved, tables

    document, parts = saved.read(arguments.model)
    if arguments.json:
        print(json.dumps(document, indent=2))
        return
    with container.well_formed(arguments.model):
        versions, table = document["versions"], tables.decode_table(document["table"])
        targets = document["options"].get("compute_capabilities", {}).get("tuple")
        kernels = sum(len(parts[x["kernels"]]) for x in document["engines"] if "kernels" in x)
        rows = {
            "saved by": f"trtcompile {versions['trtcompile']}, torch {versions['torch']}",
            "built by": versions["tensorrt"],
            "targets": ", ".join(targets or ["default"]),
            "data": f"{sum(map(len, parts)) / 1e6:.1f} MB"
            + (f" in {document['data']['name']}" if "data" in document else ""),
            "kernels": f"{kernels / 1e6:.1f} MB" if kernels else "none; compiled on first use",
            "buffers": ", ".join(entry["name"] for entry in document["state"]) or "none",
        }
        for index, name in enumerate(table.names):
            shapes = (f"{x.name}={','.join(map(_axis, x.ranges[index]))}" for x in table.inputs)
            rows[f"profile {index}"] = " ".join([name or "(unnamed)", *shapes])
        report = tables.decode_report(document["report"])
    _print_rows(rows)
    print(f"\n{report}")


def _bench(arguments: Any) -> None:
    """Measure a saved model's latency on each profile, on made-up inputs."""
    graphs = {} if arguments.cuda_graphs is None else {"cuda_graphs": arguments.cuda_graphs}
    if not (arguments.device.startswith("cuda") and torch.cuda.is_available()):
        raise TrtCompileError("Engines are timed only on a GPU. See `trtcompile doctor`.")
    module = trtcompile.load(
        arguments.model, device=arguments.device, runtime=arguments.runtime, **graphs
    )
    table, placement = module._table, module._placement
    wanted = [int(x) if x.isdecimal() and x not in table.names else x for x in arguments.profile]
    if "auto" in wanted:
        raise TrtCompileError("Leave out --profile to time every profile.")
    results: list[dict[str, Any]] = []
    for profile in [*map(table.index, wanted)] or range(len(table.names)):
        call, shapes = _sample_call(module, profile, arguments.at)
        with trtcompile.optimization_profile(module, profile), torch.cuda.device(placement.device):
            times = _time(module, call, arguments.calls)
        shares = torch.tensor([0.5, 0.9, 0.99], dtype=torch.float64)
        values = torch.tensor(times, dtype=torch.float64).quantile(shares).tolist()
        latency = dict(zip(("p50", "p90", "p99"), values, strict=True))
        name = table.names[profile]
        results.append({"profile": profile, "name": name, "shapes": shapes, "latency_us": latency})
    setup = {
        "gpu": torch.cuda.get_device_name(placement.device),
        "runtime": placement.runtime,
        "cuda_graphs": placement.options.cuda_graphs,
        "calls": arguments.calls,
    }
    if arguments.json:
        print(json.dumps(setup | {"profiles": results}, indent=2))
        return
    _print_rows(setup)
    print(f"\n{'profile':16}{'p50 us':>10}{'p90 us':>10}{'p99 us':>10}  shapes")
    for row in results:
        figures = "".join(f"{value:10.1f}" for value in row["latency_us"].values())
        sizes = " ".join(f"{k}={','.join(map(str, v))}" for k, v in row["shapes"].items())
        print(f"{row['profile']} {row['name'] or '':14}{figures}  {sizes}")


def _extract(arguments: Any) -> None:
    """Write a saved model's engines as raw plans, for the C++ library or TensorRT's tools."""
    from trtcompile.storage import container, saved

    document, parts = saved.read(arguments.model)
    with container.well_formed(arguments.model):
        plans = [parts[container.index(x["plan"], len(parts))] for x in document["engines"]]
        is_partial = len(plans) > 1 or document["report"]["fallbacks"]
    if not plans:
        raise TrtCompileError(f"{arguments.model} has no engine: all of it runs in PyTorch.")
    arguments.output.mkdir(parents=True, exist_ok=True)
    for index, plan in enumerate(plans):
        (path := arguments.output / f"engine_{index}.engine").write_bytes(plan)
        print(path)
    if is_partial:
        print("These plans leave out the ops that run in PyTorch.", file=sys.stderr)


def _doctor(arguments: Any) -> None:
    """Show versions and GPUs, and try each runtime on a small model."""
    versions = {"trtcompile": trtcompile.__version__, "Python": platform.python_version()}
    _print_rows(versions | {"torch": torch.__version__})
    try:
        from trtcompile.library import VERSION
        from trtcompile.options import Options
        from trtcompile.storage.cache import Cache
    except ImportError as error:
        raise TrtCompileError(f"{error}. Install trtcompile's dependencies again.") from None
    rows = {"TensorRT": VERSION, "cache": "off"}
    if cache := Cache.of(Options()):
        used = sum(status.st_size for _, status in cache.entries())
        rows["cache"] = f"{cache.folder} ({used / 1e6:,.0f} of {cache.max_bytes / 1e6:,.0f} MB)"
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        rows[f"GPU {index}"] = f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}"
    _print_rows(rows if count else rows | {"GPU": "none that torch can use"})
    obstacles = {}
    for runtime in ("cpp", "python", "reference"):
        obstacle = obstacles[runtime] = _try_runtime(runtime)
        _print_rows({runtime: f"does not work: {obstacle}" if obstacle else "works"})
    if obstacles["cpp"] and obstacles["python"]:
        rest = "" if obstacles["reference"] else " Models can be compiled and saved."
        raise TrtCompileError(f"No runtime can run engines here.{rest}")


def _try_runtime(runtime: str) -> str | None:
    """What keeps it from computing a small model correctly, if anything does."""
    from trtcompile.runtime import cpp

    obstacles = [cpp.obstacle()] if runtime == "cpp" else []
    if runtime != "reference" and not torch.cuda.is_available():
        obstacles.append("it needs a GPU")
    if any(obstacles):
        return "; ".join(filter(None, obstacles))
    try:
        x = torch.linspace(-1, 1, 8, device="cpu" if runtime == "reference" else "cuda")
        fast = trtcompile.compile(
            torch.nn.ReLU(), [x], runtime=runtime, require_full_compilation=True, cache=False
        )
        with _silenced("trtcompile.runtime.reference"):
            right = all(torch.equal(fast(x), x.relu()) for _ in range(3))
    except Exception as error:  # whatever it is, it is the diagnosis
        return f"{type(error).__name__}: {error}"
    return None if right else "it gave a wrong result"


def _read_program(path: Path) -> torch.export.ExportedProgram:
    if not path.is_file():
        raise TrtCompileError(f"There is no file {path}.")
    with path.open("rb") as file, _silenced("torch.export"), warnings.catch_warnings():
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
    from trtcompile.frontend.program import as_traced, own_range

    traced = dict(as_traced(program).leaves)
    variables = [name for name, x in traced.items() if isinstance(x, torch.Tensor | torch.SymInt)]
    for name in sorted({name for _, shapes in profiles for name in shapes} - set(variables)):
        raise TrtCompileError(f"The program has no input {name!r}, only {', '.join(variables)}.")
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
            {"name": title} | {f"{k}_shape": [getattr(r, k) for r in axes] for k in Range._fields}
            for (title, _), axes in zip(profiles, ranges, strict=True)
        ]
        traced[name] = Input(profiles=declared, dtype=value.dtype)
    return pytree.tree_unflatten(traced.values(), program.call_spec.in_spec)


def _sample_call(module: Any, profile: int, corner: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keyword arguments, and each input's shape."""
    from trtcompile.diagnostics.profiler import made_up

    signature, table = module._signature, module._table
    leaves = made_up(table, profile, corner, module._placement.device)
    shapes = {x.name: [getattr(axis, corner) for axis in x.ranges[profile]] for x in table.inputs}
    for index, constant in sorted(signature.constants.items()):
        leaves.insert(index, constant)
    remaining = iter(leaves)
    call = {
        name: structure.unflatten([next(remaining) for _ in range(structure.num_leaves)])
        for name, structure in signature.arguments.items()
    }
    return call, shapes


def _time(module: Any, call: dict[str, Any], count: int) -> list[float]:
    """Microseconds from each call until the GPU has finished it."""
    untimed, times = 10, []
    # By position where possible, as most callers do, since that is the faster path.
    names, kwargs = iter(module._signature.positional), dict(call)
    args = [kwargs.pop(name) for name in itertools.takewhile(call.__contains__, names)]
    state = [(buffer, buffer.clone()) for buffer in module.buffers()]
    for _ in range(untimed + count):
        for buffer, saved in state:  # a position that kept advancing would leave its KV cache
            buffer.copy_(saved)
        torch.cuda.synchronize()
        start = time.perf_counter()
        module(*args, **kwargs)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6)
    for buffer, saved in state:
        buffer.copy_(saved)
    return times[untimed:]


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


def _axis(axis: Range) -> str:
    return str(axis.min) if axis.min == axis.max else ":".join(map(str, axis))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _import(name: str) -> None:
    if "" not in sys.path:
        sys.path.append("")  # the current folder, as `python -m` has it
    try:
        importlib.import_module(name)
    except (ImportError, TypeError, ValueError) as error:
        raise TrtCompileError(f"Cannot import {name}: {error}.") from None


def _print_rows(rows: dict[str, Any]) -> None:
    for label, value in rows.items():
        print(f"{label:13}{value}", flush=True)


@contextlib.contextmanager
def _silenced(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
