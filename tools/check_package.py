"""Builds the package, installs it outside the checkout with no extras, and has it fine-tune a model.

The wheel is built from the sdist. A second install comes from a git URL, and so holds the last commit.
With --lowest, it tries the wheel alone, with the oldest dependencies that pyproject.toml allows.
It needs `build`, and a package index.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "UNFREEZE_CACHE_DIR")}


def run(*command, folder):
    environment = ENVIRONMENT | {"UNFREEZE_CACHE_DIR": str(folder / "cache"), "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    result = subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True)
    if result.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def check_contents(wheel):
    if not wheel.name.endswith("-py3-none-any.whl"):
        raise SystemExit(f"{wheel.name} is not pure Python")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = run("git", "ls-files", "--cached", "--others", "--exclude-standard", folder=ROOT / "src").splitlines()
    expected = {"unfreeze/py.typed", *(name for name in sources if (ROOT / "src" / name).exists())}
    if packed != expected:
        raise SystemExit(
            f"the wheel lacks {sorted(expected - packed)}, and should not have {sorted(packed - expected)}"
        )


def lower_bounds():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return ["==".join(re.match(r"([\w-]+)>=([\d.]+)", item).groups()) for item in dependencies]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lowest", action="store_true")
    pins = lower_bounds() if parser.parse_args().lowest else []
    with tempfile.TemporaryDirectory(prefix="unfreeze-package-") as name:
        folder = Path(name)
        run(sys.executable, "-m", "build", "--outdir", folder, ROOT, folder=folder)
        (wheel,) = folder.glob("*.whl")
        check_contents(wheel)
        print(f"built {wheel.name} ({wheel.stat().st_size / 1e6:.1f} MB) from the sdist", flush=True)

        run(sys.executable, "-m", "venv", "--without-pip", "venv", folder=folder)
        python = folder / "venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
        pip = [sys.executable, "-m", "pip", "--python", python]
        sources = [("the wheel", wheel), ("git", f"git+{ROOT.as_uri()}")]
        for label, source in sources[:1] if pins else sources:
            run(*pip, "install", "--no-compile", source, *pins, folder=folder)
            work = Path(tempfile.mkdtemp(dir=folder))
            result = run(python, "-I", ROOT / "tools" / "first_use.py", folder=work)
            print(f"installed from {label}: {result}", end="", flush=True)
            run(*pip, "uninstall", "--yes", "unfreeze", folder=folder)

        if pins:
            print(f"with {' '.join(pins)}")
            return
        run(*pip, "install", "--no-compile", f"{ROOT}[hub,text]", folder=folder)
        run(python, "-I", "-c", "import huggingface_hub, tokenizers, unfreeze", folder=folder)
        print("installed from the checkout, with the README's extras")


if __name__ == "__main__":
    main()
