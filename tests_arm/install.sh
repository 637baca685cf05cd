#!/usr/bin/env bash
# Unpacks an emulator, and aarch64 Python with torch, into a folder, and writes FOLDER/python, which runs them.
# It needs Debian's apt, but not root, and changes nothing outside the folder.
set -euo pipefail
mkdir -p "$1"
cd "$1"
# The lowest version that we support. Its aarch64 wheel is a CPU build.
TORCH=2.10.0

# Unpacks packages and all that they depend on. An empty status file makes apt take nothing as installed.
unpack() {
    local architecture=$1 state=$PWD/apt-$1
    shift
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    touch "$state/status"
    local apt=(
        apt-get -qq -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state"
        -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" -o APT::Sandbox::User="$(id -un)"
    )
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends "$@"
    for package in "$state"/archives/*.deb; do
        dpkg-deb --extract "$package" "$architecture"
    done
    rm -r "$state"
}

host=$(dpkg --print-architecture)
unpack "$host" qemu-user-static
unpack arm64 python3 libstdc++6

version=$(readlink arm64/usr/bin/python3)
wheels() {
    "${PYTHON:-python3}" -m pip install -q --no-compile --upgrade --target packages --only-binary :all: \
        --python-version "${version#python}" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "$@"
}
# pip would choose torch's requirements for this machine, and so fetch CUDA.
wheels --no-deps "torch==$TORCH"
wheels filelock fsspec jinja2 networkx sympy typing-extensions numpy llvmlite platformdirs pytest

cat > python <<SCRIPT
#!/usr/bin/env bash
here=\$(cd "\$(dirname "\$0")" && pwd)
export PYTHONPATH=\$here/packages\${PYTHONPATH:+:\$PYTHONPATH}
exec "\$here/$host/usr/bin/qemu-aarch64-static" -cpu neoverse-n1 -L "\$here/arm64" "\$here/arm64/usr/bin/$version" "\$@"
SCRIPT
chmod +x python
