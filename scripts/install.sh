#!/bin/sh
# install.sh PYTHON [PIP ARGUMENTS]: installs into .venv, by default shoal and its development tools.
set -eu
python=$1
venv=.venv/bin/python
[ ! -x $venv ] || python=$venv

"$python" -c 'import sys; sys.exit(sys.version_info < (3, 15))' || {
  echo "shoal needs Python 3.15 or newer, and $python is not. Name one: make install PYTHON=python3.15" >&2
  [ "$python" != $venv ] || echo "Remove .venv first." >&2
  exit 1
}
[ -x .venv/bin/pip ] || "$1" -m venv .venv
shift
[ $# -gt 0 ] || set -- --editable '.[dev]'

install() { $venv -m pip install --constraint constraints.txt "$@"; }

# On Linux, torch's default build brings several GB of CUDA libraries.
if [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
  echo "No NVIDIA GPU found: installing torch's CPU build."
  install --no-deps --no-index torch 2>/dev/null ||
    install --no-deps --retries 0 --timeout 10 --index-url https://download.pytorch.org/whl/cpu torch ||
    echo "The CPU build cannot be had, so the default build is used. It is larger, and runs on a CPU too."
fi
install "$@"
