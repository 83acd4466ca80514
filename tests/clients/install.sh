#!/bin/sh
# install.sh PYTHON FOLDER: makes an environment for other projects' clients.
# It sees the packages of PYTHON's own environment, so torch is downloaded once, and it changes none of them.
set -eu
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
"$1" -m venv --clear "$2"
echo "import site; site.addsitedir('$("$1" -c "$packages")')" >"$("$2/bin/python" -c "$packages")/shoal.pth"
"$2/bin/python" -m pip install --quiet --no-compile -r "$(dirname "$0")/requirements.txt"
# It asks for an old huggingface_hub, but works with the current one, which the other clients need.
"$2/bin/python" -m pip install --quiet --no-compile --no-deps text-generation==0.7.0
