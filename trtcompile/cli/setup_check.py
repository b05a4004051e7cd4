"""`trtcompile doctor`: what works on this machine, and why the rest does not."""

import platform
from typing import Any

import torch

import trtcompile
from trtcompile import TrtCompileError
from trtcompile.cli.terminal import print_rows, silenced


def doctor(arguments: Any) -> None:
    """Show versions and GPUs, and try each runtime on a small model."""
    versions = {"trtcompile": trtcompile.__version__, "Python": platform.python_version()}
    print_rows(versions | {"torch": torch.__version__})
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
    print_rows(rows if count else rows | {"GPU": "none that torch can use"})
    obstacles = {}
    for runtime in ("cpp", "python", "reference"):
        obstacle = obstacles[runtime] = _try_runtime(runtime)
        print_rows({runtime: f"does not work: {obstacle}" if obstacle else "works"})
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
        with silenced("trtcompile.runtime.reference"):
            right = all(torch.equal(fast(x), x.relu()) for _ in range(3))
    except Exception as error:  # whatever it is, it is the diagnosis
        return f"{type(error).__name__}: {error}"
    return None if right else "it gave a wrong result"
