"""An ExecuTorch delegate. It needs the `executorch` extra."""

import importlib.util

from trtcompile.errors import TrtCompileError

if importlib.util.find_spec("executorch") is None:
    raise TrtCompileError("The delegate needs ExecuTorch. Install trtcompile's `executorch` extra.")

from trtcompile.integrations.executorch.backend import TrtCompileBackend
from trtcompile.integrations.executorch.library import load_backend
from trtcompile.integrations.executorch.partitioner import TrtCompilePartitioner

__all__ = ["TrtCompileBackend", "TrtCompilePartitioner", "load_backend"]
