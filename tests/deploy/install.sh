#!/bin/sh
# Puts what `make test-deploy` needs in the folder that is named. It takes Debian, root and micromamba.
set -eu
for program in apt-get micromamba; do
  command -v $program >/dev/null || { echo "make test-deploy needs $program." >&2; exit 1; }
done
python=$PWD/.venv/bin/python
mkdir -p "$1"
cd "$1"

micromamba create --yes --quiet --prefix "$PWD/conda" --channel conda-forge \
  kubernetes-server kubernetes-client etcd kustomize prometheus bubblewrap

apt-get update -qq
apt-get install --yes -qq debootstrap iproute2 openssl
# For promtool, which conda-forge lacks. It is only unpacked, since installing it would start a service.
apt-get download -qq prometheus
dpkg --extract prometheus_*.deb prometheus
rm prometheus_*.deb

# Models made from the definitions that the Prometheus operator and KEDA publish.
"$python" -m pip install --quiet --upgrade --target schemas 'pydantic>=2.12' \
  cloudcoil-models-prometheus-operator==0.80.1.0 cloudcoil-models-keda==2.16.1.0

# A substitute for the Dockerfile's base image: a minimal Debian, with Python 3.15 in /usr/local.
echo "Making a bare Debian, which takes a few minutes."
rm -rf debian python python:3.15-slim-bookworm
debootstrap --variant=minbase --include=ca-certificates bookworm debian >debootstrap.log
micromamba create --yes --quiet --prefix "$PWD/python" --relocate-prefix /usr/local --channel conda-forge python=3.15
cp --archive python/bin python/include python/lib python/ssl debian/usr/local
mv debian python:3.15-slim-bookworm
