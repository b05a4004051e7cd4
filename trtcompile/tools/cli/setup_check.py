"""`trtcompile doctor`: what works on this machine, and why the rest does not."""

import platform
from typing import Any

import torch

import trtcompile
from trtcompile import TrtCompileError
from trtcompile.cache.store import Cache
from trtcompile.options import Options
from trtcompile.target.selection import selection
from trtcompile.tools.cli.terminal import print_rows, silenced


def doctor(arguments: Any) -> None:
    """Show versions and GPUs, and try each runtime on a small model."""
    versions = {"trtcompile": trtcompile.__version__, "Python": platform.python_version()}
    print_rows(versions | {"torch": torch.__version__})
    library, _, reason = selection()
    rows = {"TensorRT": f"{library}, because {reason}", "cache": "off"}
    if cache := Cache.of(Options()):
        used = sum(status.st_size for _, status in cache.entries())
        rows["cache"] = f"{cache.folder} ({used / 1e6:,.0f} of {cache.max_bytes / 1e6:,.0f} MB)"
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        rows[f"GPU {index}"] = f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}"
    print_rows(rows if count else rows | {"GPU": "none that torch can use"})
    problems = {}
    for runtime in ("cpp", "python", "reference"):
        problem = problems[runtime] = _try_runtime(runtime)
        print_rows({runtime: f"does not work: {problem}" if problem else "works"})
    print_rows({"refit": _try_refit()})
    if problems["cpp"] and problems["python"]:
        rest = "" if problems["reference"] else " Models can be compiled and saved."
        raise TrtCompileError(f"No runtime can run engines here.{rest}")


def _try_refit() -> str:
    from trtcompile.compiler.refit_support import REQUIREMENT

    if not torch.cuda.is_available():
        return f"only on the reference runtime. {REQUIREMENT}"
    try:
        model, x = torch.nn.Linear(16, 16).cuda(), torch.ones(16, 16, device="cuda")
        fast = trtcompile.compile(model, [x], refittable=True, cache=False)
        fast.refit({"weight": torch.eye(16), "bias": torch.ones(16)})
        right = bool(fast.engines) and torch.equal(fast(x), x + 1)
    except Exception as error:  # whatever it is, it is the diagnosis
        return f"does not work: {error}"
    return "works" if right else "does not work: it gave a wrong result"


def _try_runtime(runtime: str) -> str | None:
    """What keeps it from computing a small model correctly, if anything does."""
    from trtcompile.runtime.executors import cpp

    problems = [cpp.why_unusable()] if runtime == "cpp" else []
    if runtime != "reference" and not torch.cuda.is_available():
        problems.append("it needs a GPU")
    if any(problems):
        return "; ".join(filter(None, problems))
    try:
        x = torch.linspace(-1, 1, 8, device="cpu" if runtime == "reference" else "cuda")
        fast = trtcompile.compile(
            torch.nn.ReLU(), [x], runtime=runtime, require_full_compilation=True, cache=False
        )
        with silenced("trtcompile.runtime.executors.evaluating"):
            right = all(torch.equal(fast(x), x.relu()) for _ in range(3))
    except Exception as error:  # whatever it is, it is the diagnosis
        return f"{type(error).__name__}: {error}"
    return None if right else "it gave a wrong result"
