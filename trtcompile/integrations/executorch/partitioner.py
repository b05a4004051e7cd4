"""`TrtCompilePartitioner`: compiles a program before it is decomposed, and tags the calls."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram

from trtcompile.artifact.report import Report
from trtcompile.errors import TrtCompileError
from trtcompile.frontend.compile import compile
from trtcompile.integrations.executorch.backend import DATA_FILE, TrtCompileBackend, is_call
from trtcompile.integrations.executorch.rewriting import with_calls
from trtcompile.options import Options


class TrtCompilePartitioner(Partitioner):
    """For `to_edge_transform_and_lower`. It takes the inputs and the options of `compile`.

    With `data_file`, the engines go into `<data_file>.ptd`. With a `device` such as "cuda:0",
    ExecuTorch plans the delegates' inputs and outputs on that GPU.
    """

    def __init__(
        self,
        inputs: Sequence[Any] | None = None,
        *,
        kwarg_inputs: Mapping[str, Any] | None = None,
        data_file: str | None = None,
        device: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if Options.parse({k: x for k, x in options.items() if k != "calibration_calls"}).dryrun:
            raise TrtCompileError("A dry run has no engines to delegate to. Leave out dryrun.")
        self._inputs, self._options = inputs, options | {"kwarg_inputs": kwarg_inputs}
        self._specs = []
        if data_file is not None:
            if not re.fullmatch(r"[^/\\]+", name := str(data_file).removesuffix(".ptd")):
                raise TrtCompileError(f"data_file is a name without a folder, not {data_file!r}.")
            self._specs.append(CompileSpec(DATA_FILE, name.encode()))
        if device is not None and str(device) != "cpu":
            if not re.fullmatch(r"cuda(:\d+)?", str(device)):
                raise TrtCompileError(f"device must be like 'cuda:0', or None, not {device!r}.")
            self._specs.append(CompileSpec("target_device", str(device).encode()))
        #: Of the latest program: what runs in engines, and why the rest is left to ExecuTorch.
        self.report: Report | None = None

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """Converters work best on whole ops, and checking and repair need the whole model."""
        compiled = compile(exported_program, self._inputs, **self._options)
        self.report = compiled.report
        return with_calls(exported_program, compiled.artifact)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        if self.report is None:
            raise TrtCompileError(
                "TrtCompilePartitioner needs the program before it is decomposed. "
                "Pass it to to_edge_transform_and_lower, not to to_backend."
            )
        tags: dict[str, DelegationSpec] = {}
        signature = exported_program.graph_signature
        for node in filter(is_call, exported_program.graph.nodes):
            tag = f"trtcompile_{len(tags)}"
            tags[tag] = DelegationSpec(TrtCompileBackend.__name__, self._specs)
            results = [user for user in node.users if user.target is operator.getitem]
            for member in (node.args[1], node, *results):
                member.meta["delegation_tag"] = tag
        # ExecuTorch would otherwise leave the buffers that calls change uninitialized.
        for node in exported_program.graph.find_nodes(op="placeholder"):
            if signature.inputs_to_buffers.get(node.name) in signature.buffers_to_mutate.values():
                node.meta["et_init_buffer"] = True
        return PartitionResult(exported_program, tags)
