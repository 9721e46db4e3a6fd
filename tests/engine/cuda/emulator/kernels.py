"""Compiles the very text of generated kernels for the CPU, and launches them."""

import collections
import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
_KERNEL = re.compile(
    r'extern "C" __global__ void __launch_bounds__\((?P<threads>\d+)\) (?P<name>\w+)'
    r"\((?P<parameters>.*)\) \{\n(  .*\n)*\}"
)
# Signed overflow, wide shifts and casts out of range would mean something else on a GPU, so they end the process.
_STRICT = ("-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error")


def _compiled(source, *options):
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-ffp-contract=off", "-fno-exceptions", *options]
        run = subprocess.run(
            [*command, "-xc++", "-", "-o", f"{folder}/out"], input=source, text=True, capture_output=True
        )
        assert run.returncode == 0, run.stderr
        return Path(folder, "out").read_bytes()


def _loaded(code, mode=ctypes.RTLD_LOCAL):
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(code)
        file.flush()
        return ctypes.CDLL(file.name, mode)


@functools.cache
def _launch():
    code = _compiled((_HERE / "grid.cpp").read_text(), "-O1", "-U_FORTIFY_SOURCE", "-fcf-protection=none")
    launch = _loaded(code, ctypes.RTLD_GLOBAL).launch
    launch.argtypes, launch.restype = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 3 + [ctypes.c_bool], ctypes.c_bool
    return launch


_waiting = []


def compile_module(source, architecture):
    """In place of NVRTC. Starting g++ costs more than a small module does, so all wait for the first launch."""
    return source.encode()


def _compile_waiting():
    _launch()
    by_prelude = collections.defaultdict(list)
    for number, function in enumerate(_waiting):
        arguments = ", ".join(f"({type})values[{place}]" for place, type in enumerate(function.types))
        by_prelude[function.prelude] += [
            function.text.replace(function.name, f"kernel_{number}", 1),
            f'extern "C" void entry_{number}(const long long* values) {{ kernel_{number}({arguments}); }}',
        ]
    for prelude, texts in by_prelude.items():
        library = _loaded(_compiled("\n".join([(_HERE / "device.h").read_text(), prelude, *texts]), "-w", *_STRICT))
        for number, function in enumerate(_waiting):
            if function.prelude == prelude:
                function.entry = getattr(library, f"entry_{number}")
    _waiting.clear()


class Module:
    def load(self, cubin):
        source = cubin.decode()
        self._prelude = source[: _KERNEL.search(source).start()]
        self._kernels = {found["name"]: found for found in _KERNEL.finditer(source)}

    def get_function(self, name):
        _waiting.append(Function(self._prelude, self._kernels[name]))
        return _waiting[-1]


class Function:
    def __init__(self, prelude, found):
        self.prelude, self.text, self.name, self.entry = prelude, found[0], found["name"], None
        self.types = re.findall(r"((?:const )?\w+\*?) (?:__restrict__ )?\w+", found["parameters"])
        self._threads, self._has_barriers = int(found["threads"]), bool(re.search("across_|__syncthreads", self.text))

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        (blocks,), (x, y) = grid, block
        assert 0 < blocks < 2**31
        assert 0 < x * y <= self._threads
        assert x * y % 32 == 0
        assert [type(value) for value in args] == [int] * len(self.types)
        values = (ctypes.c_int64 * len(args))(*args)

        def run():
            if self.entry is None:
                _compile_waiting()
            assert _launch()(self.entry, values, blocks, x, y, self._has_barriers), "threads missed a barrier"

        stream._enqueue("kernel", run)
