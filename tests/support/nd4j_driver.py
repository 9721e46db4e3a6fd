"""The real ND4J, in a JVM that runs tools/samediff/Driver.java. `make samediff` builds it."""

import base64
import json
import os
import select
import subprocess

import ml_dtypes
import numpy as np

from tests import ROOT

BUILD = ROOT / "build" / "samediff"
_NAMES = {"DOUBLE": "float64", "FLOAT": "float32", "HALF": "float16", "BFLOAT16": ml_dtypes.bfloat16, "BOOL": "bool"}
_NAMES |= {"LONG": "int64", "INT": "int32", "SHORT": "int16", "BYTE": "int8", "UBYTE": "uint8", "UTF8": "object"}
_NAMES |= {"UINT16": "uint16", "UINT32": "uint32", "UINT64": "uint64"}
JAVA_NAMES = {np.dtype(ours): theirs for theirs, ours in _NAMES.items()}
QUICK_START = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")


class Nd4jError(Exception):
    """ND4J threw, crashed or hung."""


def encode(item):
    if isinstance(item, os.PathLike):
        return os.fspath(item)
    array = np.asarray(item)
    array = array.astype(array.dtype.newbyteorder("=")) if array.dtype.byteorder == ">" else array
    data = array.ravel().tolist() if array.dtype == object else base64.b64encode(array.tobytes()).decode()
    return {"dtype": JAVA_NAMES[array.dtype], "shape": array.shape, "data": data}


def decode(item):
    if item.keys() != {"dtype", "shape", "data"}:
        return item
    if item["dtype"] == "UTF8":
        return np.array(item["data"], object).reshape(item["shape"])
    return np.frombuffer(base64.b64decode(item["data"]), _NAMES[item["dtype"]]).reshape(item["shape"])


class Driver:
    """One JVM on one thread. It starts with the first request, and again after a crash."""

    def __init__(self, options=QUICK_START, patience=120, jars=()):
        self._options, self._patience, self._jars, self._process = options, patience, jars, None

    def _start(self):
        reading, writing = os.pipe()
        quiet_crashes = "-XX:+SuppressFatalErrorMessage", "-XX:-CreateCoredumpOnCrash"
        paths = os.pathsep.join([str(BUILD / "classes"), str(BUILD / "*"), *self._jars])
        with (BUILD / "driver.log").open("ab") as log:
            self._process = subprocess.Popen(
                ["java", *self._options, *quiet_crashes, "-cp", paths, "Driver", f"/dev/fd/{writing}"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[writing],
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            )
        os.close(writing)
        self._replies = os.fdopen(reading, "rb")

    def close(self):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._replies.close()
            self._process = None

    def ask(self, command, **request):
        if not self._process:
            self._start()
        self._process.stdin.write(json.dumps({"command": command, **request}, default=encode).encode() + b"\n")
        self._process.stdin.flush()
        is_ready = select.select([self._replies], [], [], self._patience)[0]
        if not (line := is_ready and self._replies.readline()):
            self.close()
            raise Nd4jError(f"the JVM {'crashed' if is_ready else 'hung'}; see {BUILD / 'driver.log'}")
        reply = json.loads(line, object_hook=decode)
        if "error" in reply:
            raise Nd4jError(reply["error"])
        return reply["result"]

    def run(self, path, feeds, names):
        self.ask("load", path=path, feeds=feeds)
        return self.ask("output", names=names)
