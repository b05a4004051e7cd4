"""`trtcompile.dynamo`, for scripts that begin with `import trtcompile as torch_tensorrt`."""

import types
from typing import Any

from trtcompile.frontend.compile import compile
from trtcompile.runtime.module import CompiledModule


def _compile(exported_program: Any, inputs: Any = None, **options: Any) -> CompiledModule:
    return compile(exported_program, inputs, **options)


dynamo = types.SimpleNamespace(compile=_compile)
