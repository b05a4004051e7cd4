"""`TrtCompileBackend`: turns one call of a saved model into a delegate's bytes."""

import io
import json
from typing import Any

import xxhash
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from torch import fx
from torch.export import ExportedProgram

from trtcompile.artifact.format import cpp_support, files
from trtcompile.errors import TrtCompileError
from trtcompile.torch_internals import executorch_data_store

#: The key of the compile spec that names the .ptd file.
DATA_FILE = "data_file"


def is_call(node: fx.Node) -> bool:
    name = getattr(node.target, "name", None)
    return callable(name) and name() == "trtcompile::call"


class TrtCompileBackend(BackendDetails):
    """The model's file becomes named data. runtime_cpp/executorch/delegate.cpp reads the rest."""

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[Any]) -> PreprocessResult:
        graph, signature = edge_program.graph, edge_program.graph_signature
        (call,) = filter(is_call, graph.nodes)
        _, constant, layout, tensors, ints = list[Any](call.args)
        target = next(x.target for x in signature.input_specs if x.arg.name == constant.name)
        file = (edge_program.state_dict | edge_program.constants)[target].numpy().tobytes()
        document, _ = files.read_from(io.BytesIO(file), "A compiled module in the program")
        if obstacles := cpp_support.needs_torch(document):
            raise TrtCompileError(
                f"A compiled module in the program needs PyTorch for {', '.join(obstacles)}. "
                "Export the original model, so that ExecuTorch can run those."
            )
        key, arguments = f"trtcompile-{xxhash.xxh128_hexdigest(file)}", signature.user_inputs
        words = ["trtcompile-1", key, len(arguments)]
        given = {"t": iter(tensors), "i": iter(ints)}
        for kind in json.loads(layout)[0][: len(document["table"]["inputs"])]:
            x = next(given[kind])
            words += ["argument", arguments.index(x.name)] if isinstance(x, fx.Node) else ["int", x]
        # The operator returns only tensors. So does a lone engine, whose file has no `results`.
        results = (document.get("variants") or [document])[0]["results"] or json.loads(layout)[1]
        tensor_outputs = [index for index, (dtype, *_) in enumerate(results) if dtype]
        for picked in list[Any](graph.output_node().args)[0]:
            words += ["output", tensor_outputs[picked.args[1] - 1]]

        store = executorch_data_store()
        tag = next((x.value.decode() for x in compile_specs if x.key == DATA_FILE), None)
        store.add_named_data(key, file, external_tag=tag)
        header = " ".join(map(str, words)).encode()
        return PreprocessResult(header, data_store_output=store.get_named_data_store_output())
