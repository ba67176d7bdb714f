"""Install the peers into an environment of their own: python -m benchmarks.install."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

DIRECTORY = Path(__file__).parent
PEERS = Path(os.environ.get("BENCHMARK_PEERS") or DIRECTORY.parent / ".venv-peers").absolute()
PEERS_PYTHON = PEERS / "bin/python"
NPM_PREFIX = PEERS / "node"


def install_python_packages():
    uv = [sys.executable, "-m", "uv", "--quiet"]
    if not PEERS_PYTHON.exists():
        subprocess.run([*uv, "venv", "--python", sys.executable, PEERS], check=True)
    requirements = DIRECTORY / "peers/requirements.txt"
    install = [*uv, "pip", "install", "--compile-bytecode", "--python", PEERS_PYTHON]
    subprocess.run([*install, "--requirements", requirements], check=True)


def install_node_packages():
    if not shutil.which("npm"):
        print("npm is not on PATH. Omit graphile-worker from --peers.", file=sys.stderr)
        return
    NPM_PREFIX.mkdir(exist_ok=True)
    for name in ("package.json", "package-lock.json"):
        shutil.copy(DIRECTORY / "peers" / name, NPM_PREFIX)
    flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
    subprocess.run(["npm", "ci", *flags], cwd=NPM_PREFIX, check=True)


def main():
    install_python_packages()
    install_node_packages()


if __name__ == "__main__":
    main()
