# shellcheck shell=sh
# Sourced by the scripts beside it. On Debian and Ubuntu it installs what building and running nilgrad
# needs and the machine lacks. On other systems it installs nothing.

is_debian() {
    grep -Eqs '^ID(_LIKE)?=.*(debian|ubuntu)' /etc/os-release && command -v apt-get >/dev/null
}

as_root() {
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

install_packages() {
    echo "Installing with apt-get: $*" >&2
    if [ "$(id -u)" -ne 0 ] && ! command -v sudo >/dev/null; then
        echo "There is no sudo here. As root, run: apt-get update && apt-get install $*" >&2
        exit 1
    fi
    # One unreachable source fails the update, though the packages may come from another.
    as_root apt-get update -qq >&2 || true
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >&2
}

any_exists() {
    for path in "$@"; do
        [ -e "$path" ] && return 0
    done
    return 1
}

# Whether the Vulkan loader would find a driver whose manifest's name starts with $1.
has_manifest() {
    for folder in /etc /usr/share /usr/local/share "${XDG_DATA_HOME:-${HOME:-}/.local/share}"; do
        any_exists "$folder/vulkan/icd.d/$1"*.json && return 0
    done
    return 1
}

has_driver() {
    [ -n "${VK_DRIVER_FILES:-}${VK_ICD_FILENAMES:-}" ] && return 0
    # Lavapipe needs no GPU; any other driver does.
    has_manifest lvp || { has_manifest "" && any_exists /dev/dri/renderD* /dev/nvidia[0-9]* /dev/dxg; }
}

# rustc links through cc, against the C library's start-up files.
has_linker() {
    command -v cc >/dev/null && [ -e "$(cc -print-file-name=crt1.o)" ]
}

set_up_rust() {
    command -v cargo >/dev/null || PATH="${CARGO_HOME:-${HOME:-}/.cargo}/bin:$PATH"
    if ! command -v cargo >/dev/null; then
        echo "cargo was not found. Install Rust first: https://rustup.rs" >&2
        exit 1
    fi
    has_linker || ! is_debian || install_packages gcc libc6-dev
}

# Rust, and a driver.
set_up() {
    set_up_rust
    is_debian || return 0
    set --
    /sbin/ldconfig -p | grep 'libvulkan\.so\.1 ' >/dev/null || set -- "$@" libvulkan1
    has_driver || set -- "$@" mesa-vulkan-drivers
    [ $# -eq 0 ] || install_packages "$@"
}

# Makes the virtual environment $venv.
set_up_python() {
    venv=target/venv
    export PIP_DISABLE_PIP_VERSION_CHECK=1
    python3 -c 'import ensurepip' 2>/dev/null || ! is_debian || install_packages python3 python3-venv
    [ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
    export PYO3_PYTHON="$PWD/$venv/bin/python" PYO3_BUILD_EXTENSION_MODULE=1
}

# Runs a cargo command on the library, the Python module and the C library. Named together, they share one build of
# each dependency.
cargo_with_python() {
    verb=$1
    shift
    cargo "$verb" --locked --package nilgrad --package nilgrad-python --package nilgrad-c "$@"
}

# Puts a Rust that has the standard library for WebAssembly on the path. Where rustup cannot add that, it
# takes conda-forge's, which pairs it with a compiler of its own.
set_up_wasm() {
    own=$PWD/target/rust-wasm
    [ ! -d "$own" ] || PATH=$own/bin:$PATH
    [ -d "$(rustc --print target-libdir --target wasm32-unknown-unknown)" ] && return 0
    rustup target add wasm32-unknown-unknown && return 0
    if ! command -v micromamba >/dev/null; then
        echo "Rust's target wasm32-unknown-unknown is missing. Install it with rustup or your package manager." >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$own" --channel conda-forge rust=1.96.0 rust-std-wasm32-unknown-unknown=1.96.0
    PATH=$own/bin:$PATH
}

# Chromium, and in web/node_modules what drives it and lints the page.
set_up_browser() {
    { command -v chromium || command -v chromium-browser || command -v google-chrome; } >/dev/null ||
        ! is_debian || install_packages chromium
    command -v npm >/dev/null || ! is_debian || install_packages nodejs npm
    [ -d web/node_modules ] || npm ci --prefix web --no-audit --no-fund
}

# What the feature `mpi` needs to build and to run.
set_up_mpi() {
    is_debian || return 0
    set --
    command -v mpicc >/dev/null && command -v mpirun >/dev/null || set -- libopenmpi-dev openmpi-bin
    any_exists /usr/lib/llvm-*/lib/libclang.so || set -- "$@" libclang-dev
    [ $# -eq 0 ] || install_packages "$@"
}

# What a C program on Vulkan needs to build.
set_up_c() {
    is_debian || return 0
    set --
    command -v pkg-config >/dev/null || set -- pkgconf
    [ -e /usr/include/vulkan/vulkan.h ] || set -- "$@" libvulkan-dev
    [ $# -eq 0 ] || install_packages "$@"
}

# That, a C++ compiler, which brings the sanitizers, and Vulkan's validation layer.
set_up_c_checks() {
    set_up_c
    is_debian || return 0
    set --
    command -v c++ >/dev/null || set -- g++
    any_exists /usr/share/vulkan/explicit_layer.d/*validation.json || set -- "$@" vulkan-validationlayers
    [ $# -eq 0 ] || install_packages "$@"
}
