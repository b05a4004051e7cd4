"""Builds and drives the C++ test programs of runtime_cpp/tests, which run under ASan and UBSan.

On the "gpu" they use the driver and TensorRT. On the "host" both are stand-ins, and each engine is
evaluated here, from its network. So the same test shows the same C++ logic right in both places.
"""

import contextlib
import functools
import importlib.util
import os
import struct
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from trtcompile.artifact.bindings import int_input_shape
from trtcompile.target.library import DTYPES, library, trt_dtype

ROOT = Path(__file__).parents[1]
PLACES = ["host", pytest.param("gpu", marks=pytest.mark.gpu)]
CODES = {dtype: int(trt_dtype(dtype)) for dtype in DTYPES}
INTEGER = -1


def shell(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=550)
    assert done.returncode == 0, f"{command} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def package_folder(name):
    spec = importlib.util.find_spec(name)
    return spec and Path(next(iter(spec.submodule_search_locations)))


def executorch_flags():
    folder = package_folder("executorch")
    return ["-DTRTCOMPILE_EXECUTORCH=ON", f"-Dexecutorch_DIR={folder}/share/cmake"] * bool(folder)


def build(name, source, *flags):
    """Builds in a folder that lasts, so that only the first test to ask pays for it."""
    (folder := ROOT / "build" / name).mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        shell("cmake", "-S", ROOT / source, "-B", folder, *flags)
        shell("cmake", "--build", folder, "--parallel", 2)
        if name == "package":
            shell("cmake", "--install", folder)
    return folder


@functools.cache
def programs():
    """Their folder. TRTCOMPILE_TEST_PROGRAMS names one that was built elsewhere."""
    if given := os.environ.get("TRTCOMPILE_TEST_PROGRAMS"):
        return Path(given)
    tensorrt = package_folder("tensorrt_rtx_libs") / "libtensorrt_rtx.so.1"
    flags = ["-DTRTCOMPILE_TESTS=ON", f"-DTRTCOMPILE_TENSORRT={tensorrt}", *executorch_flags()]
    return build("tests", "runtime_cpp", *flags) / "tests"


@functools.cache
def installed():
    """The prefix of the CMake package, as a user would install it: without sanitizers."""
    flags = ["-DCMAKE_BUILD_TYPE=None", f"-DCMAKE_INSTALL_PREFIX={ROOT / 'build/prefix'}"]
    build("package", "runtime_cpp", *flags, *executorch_flags())
    return ROOT / "build/prefix"


class Wire:
    """The other end of runtime_cpp/tests/wire.h."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    def number(self):
        self.writer.flush()
        if len(data := self.reader.read(8)) < 8:
            raise EOFError("The program has ended.")
        return struct.unpack("q", data)[0]

    def bytes(self):
        return self.reader.read(self.number())

    def text(self):
        return self.bytes().decode(errors="replace")

    def value(self):
        """A tensor, which is zeros if it comes without elements; or a text."""
        code, shape = self.number(), [self.number() for _ in range(self.number())]
        if code == INTEGER:
            return self.text()
        dtype = next(dtype for dtype, known in CODES.items() if known == code)
        if not (data := self.bytes()):
            return torch.zeros((), dtype=dtype).expand(shape)
        return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)

    def send(self, *items):
        for item in items:
            if isinstance(item, int):
                self.writer.write(struct.pack("q", item))
            else:
                data = item if isinstance(item, bytes) else str(item).encode()
                self.writer.write(struct.pack("q", len(data)) + data)

    def send_value(self, x):
        if not torch.is_tensor(x):
            return self.send(INTEGER, 1, x, b"")
        data = x.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return self.send(CODES[x.dtype], x.ndim, *x.shape, data)


class Evaluator:
    """Answers runtime_cpp/tests/piped_tensorrt.cpp, and refuses what TensorRT would."""

    def __init__(self, engines):
        self.engines = list(engines)
        #: The plan's profile and the inputs' shapes, for each run.
        self.runs, self.kernels = [], []
        self.output_shapes = functools.cache(self.output_shapes)

    def serve(self, wire):
        with contextlib.suppress(EOFError, BrokenPipeError), wire.reader, wire.writer:
            while True:
                match wire.text():
                    case "release":
                        wire.send(f"{library().name} {'.'.join(map(str, library().release))}")
                    case "load":
                        self.load(wire, wire.bytes(), wire.bytes())
                    case request:
                        self.run(wire, wire.number(), wire.number(), request == "run")

    def load(self, wire, plan, kernels):
        self.kernels.append(kernels)
        if plan not in (plans := [engine.plan for engine in self.engines]):
            return wire.send("It is no plan.")
        spec = self.engines[number := plans.index(plan)].spec
        inputs, profiles = spec.table.inputs, len(spec.table.names) + len(spec.fixed)
        wire.send("", number, profiles, len(inputs) + len(spec.outputs))
        for x in inputs:
            wire.send(x.name, CODES[x.dtype or torch.int64], 1, len(x.ranges[0]) if x.dtype else 2)
        for x in spec.outputs:
            wire.send(x.name, CODES[x.dtype], 0, 0)
        return None

    def run(self, wire, number, profile, has_values):
        spec = self.engines[number].spec
        table, inputs = spec.table, [wire.value() for _ in spec.table.inputs]
        shapes = tuple(
            tuple(x.shape) if s.dtype else (len(x) - int_input_shape(s, 0)[0],)
            for s, x in zip(table.inputs, inputs, strict=True)
        )
        fixed = profile - len(table.names)
        ranks_agree = [*map(len, shapes)] == [len(x.ranges[0]) for x in table.inputs]
        if not ranks_agree or not (
            table.accepts(shapes, profile) if fixed < 0 else spec.fixed[fixed] == shapes
        ):
            return wire.send("The shapes are outside the profile.")
        try:
            if has_values:
                self.runs.append((profile, shapes))
                outputs = self.evaluate(number, inputs)
            else:
                outputs = self.output_shapes(number, *((x.shape, x.dtype) for x in inputs))
        except Exception as error:
            return wire.send(repr(error))
        wire.send("")
        for x in outputs:
            wire.send_value(x)
        return None

    @torch.no_grad()
    def evaluate(self, number, inputs):
        engine = self.engines[number]
        return engine.evaluate(
            {spec.name: x for spec, x in zip(engine.spec.table.inputs, inputs, strict=True)}
        )

    def output_shapes(self, number, *inputs):
        return self.evaluate(number, [torch.zeros(shape, dtype=dtype) for shape, dtype in inputs])


class Refused(Exception):
    """What the program threw, after the name of its type."""


class Program:
    """One of the programs. On the host, `engines` are the `EngineArtifact`s that it may load."""

    def __init__(self, name, place, engines=(), arguments=()):
        if not (path := programs() / f"{name}_on_{place}").exists():
            pytest.skip(f"{name} needs libjansson-dev, libxxhash-dev and, for a .pte, ExecuTorch")
        self.evaluator = Evaluator(engines)
        (theirs_in, ours_out), (ours_in, theirs_out) = os.pipe(), os.pipe()
        folders = [package_folder("tensorrt_rtx_libs"), os.environ.get("LD_LIBRARY_PATH")]
        environment = os.environ | {
            "TRTCOMPILE_TEST_PIPES": f"{theirs_in} {theirs_out}",
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, filter(None, folders))),
            # CUDA maps memory where ASan keeps a guard region, and frees little at exit.
            "ASAN_OPTIONS": "protect_shadow_gap=0:detect_leaks=0" * (place == "gpu"),
        }
        command = [path, *map(str, arguments)]
        pipe, shared = subprocess.PIPE, (theirs_in, theirs_out)
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=environment, pass_fds=shared
        )
        for descriptor in shared:
            os.close(descriptor)
        served = Wire(os.fdopen(ours_in, "rb"), os.fdopen(ours_out, "wb"))
        threading.Thread(target=self.evaluator.serve, args=(served,), daemon=True).start()
        self.wire = Wire(self.process.stdout, self.process.stdin)

    def __call__(self, command, word="", /, **named):
        self.wire.send(command, word, len(named))
        for name, value in named.items():
            self.wire.send(name)
            self.wire.send_value(value)
        if problem := self.wire.text():
            raise Refused(problem)
        return {self.wire.text(): self.wire.value() for _ in range(self.wire.number())}

    def finish(self):
        """What it printed. A sanitizer's finding, a leak included, gives another exit status."""
        printed = self.process.communicate(timeout=300)[0]
        assert self.process.returncode == 0
        return printed.decode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.finish()
