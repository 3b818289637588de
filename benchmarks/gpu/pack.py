"""Pack what a GPU host with no network lacks: `python -m benchmarks.gpu.pack FOLDER`.

The host needs Linux on x86-64, Python 3.12, and CuPy for CUDA 13, with the packages of `ON_HOST`.
Each archive unpacks over the checkout, and is under 60 MB, for hosts that limit uploads.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks.gpu.check import CHECKOUT, SITE

ON_HOST = (
    "aiohttp click filelock fsspec grpcio jinja2 msgpack numba pandas protobuf psutil pyarrow "
    "pytest pytest-timeout pytest-xdist pyyaml requests scikit-learn tqdm"
)
_RAPIDS = ("nvforest", "libnvforest", "pylibraft", "rmm", "librmm")
# Their dependencies are not followed: libraft alone would bring gigabytes.
_WHEELS = {
    "peers": [
        *("msgspec", "sqlglot", "skops", "prettytable", "wcwidth", "lightgbm", "treelite==4.7.*"),
        *("rapids-logger", *(f"{name}-cu13==26.10.*" for name in _RAPIDS)),
    ],
    "ray": ["ray", "jsonschema", "jsonschema-specifications", "referencing", "rpds-py"],
    "xgboost": ["xgboost-cu13"],
}
_UNUSED = ("ray/jars", "ray/rllib", "ray/dashboard/client/build/static", "lib*/include")
_WITH_SYMBOLS = ("ray/_raylet.so", "ray/core/src/ray/*/gcs_server", "ray/core/src/ray/*/raylet")
# This model's file takes 600 MB, so the host trains the model itself.
_NOT_PACKED = "random-forest"


def _archive(path: Path, root: Path, names: Iterable[Path | str]) -> None:
    command = ["tar", "-I", "xz -T0 --x86 --lzma2=preset=6", "-cf", path, "-C", root, "-T", "-"]
    subprocess.run(command, input="\n".join(map(str, names)), text=True, check=True)


def pack_checkout(path: Path) -> None:
    names = subprocess.check_output(["git", "ls-files"], cwd=CHECKOUT, text=True)
    _archive(path, CHECKOUT, names.splitlines())


def pack_models(path: Path) -> None:
    from benchmarks.gpu.forests import all_workloads

    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, "build", "benchmarks")
        folder.mkdir(parents=True)
        for name, workload in all_workloads().items():
            if name != _NOT_PACKED:
                shutil.copy(workload.model_file, folder)
        _archive(path, Path(root), ["build"])


def pack_wheels(path: Path, requirements: list[str]) -> None:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in (17, 24, 27, 28, 34))]
    with tempfile.TemporaryDirectory() as root:
        site = Path(root) / SITE.relative_to(CHECKOUT)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        command += ["--only-binary=:all:", "--python-version=3.12", f"--target={site}"]
        # nvForest needs an older Treelite than the benchmarks of the CPU do.
        pins = re.sub(r"(?m)^treelite==.*", "", (CHECKOUT / "constraints.txt").read_text())
        Path(root, "pins.txt").write_text(pins)
        command += [f"--constraint={root}/pins.txt"]
        command += [f"--platform={tag}_x86_64" for tag in tags]
        subprocess.run([*command, *requirements], check=True)
        for folder in [found for pattern in _UNUSED for found in site.glob(pattern)]:
            shutil.rmtree(folder)
        for binary in [found for pattern in _WITH_SYMBOLS for found in site.glob(pattern)]:
            subprocess.run(["strip", "--strip-unneeded", binary], check=True)
        _archive(path, Path(root), ["build"])


def main() -> None:
    packs = ["checkout", "models", *_WHEELS]
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.pack", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=packs, default=packs)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        path = options.folder.resolve() / f"{name}.tar.xz"
        if name in _WHEELS:
            pack_wheels(path, _WHEELS[name])
        else:
            (pack_checkout if name == "checkout" else pack_models)(path)
        print(f"{path}: {path.stat().st_size / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
