# shellcheck shell=bash
# What launch/run, tests/run and tests/lint share: finding packages, and building quietly.
# Source it with $root set. Nothing here reads standard input or writes to standard output.
: "${root:?}"

# Each line is a probe, then the Debian or Ubuntu packages that satisfy it. A probe is a program,
# a /path/pattern, lib:NAME for a pkg-config module, or venv for Python's virtual environments.
# Probing for the thing, not the package, lets other distributions and hand-built libraries through.
build_needs=(
    "cc build-essential"
    "cmake cmake"
    "ninja ninja-build"
    "pkg-config pkg-config"
    "protoc-c protobuf-c-compiler"
    "mpirun openmpi-bin"
    "mpicc libopenmpi-dev"
    "pip3 python3-pip" # only to download the grammar engine
    "lib:jansson libjansson-dev"
    "lib:libcrypto libssl-dev"
    "lib:libcurl libcurl4-openssl-dev ca-certificates"
    "lib:libevent libevent-dev"
    "lib:libnghttp2 libnghttp2-dev"
    "lib:libpcre2-8 libpcre2-dev"
    "lib:libprotobuf-c libprotobuf-c-dev"
    "lib:libutf8proc libutf8proc-dev"
    "lib:libxxhash libxxhash-dev"
    "lib:libzmq libzmq3-dev"
    "lib:yaml-0.1 libyaml-dev"
)
# shellcheck disable=SC2034 # for the scripts that source this one
test_needs=(
    "${build_needs[@]}"
    "lib:cmocka libcmocka-dev"
    "venv python3-venv"
    "ip iproute2"
)

say() {
    printf 'lockstep: %s\n' "$*" >&2
}

die() {
    say "error: $*"
    exit 1
}

have() {
    case $1 in
    lib:*) pkg-config --exists "${1#lib:}" ;;
    /*) compgen -G "$1" ;;
    venv) python3 -c 'import ensurepip, venv' ;;
    *) command -v "$1" ;;
    esac </dev/null >/dev/null 2>&1
}

# Runs the command under the checkout's lock, so that concurrent runs take turns.
locked() {
    mkdir -p "$root/build" || die "cannot write to $root/build"
    (
        flock -n 9 || { say "waiting for another build in $root" && flock 9; }
        "$@" </dev/null 9>&-
    ) 9>"$root/build/.lock"
}

# quietly LOG COMMAND...: shows the end of the command's output only if it fails.
quietly() {
    local log=$1
    shift
    "$@" >"$log" 2>&1 && return
    tail -n 40 "$log" >&2
    die "$1 failed; all of its output is in $log"
}

ask_for_sudo() {
    local answer remedy="apt-get update && apt-get install $*"
    have sudo || die "packages are missing. Run as root: $remedy"
    { : </dev/tty; } 2>/dev/null ||
        die "packages are missing, and there is no terminal to ask on. Run: sudo sh -c '$remedy'"
    printf 'Lockstep needs these packages: %s\nInstall them with sudo apt-get? [Y/n] ' "$*" >/dev/tty
    read -r answer </dev/tty || answer=n
    [[ $answer =~ ^([Yy]([Ee][Ss])?)?$ ]] || die "nothing was installed. To do it yourself, as root: $remedy"
    sudo true || die "sudo was refused. Run as root: $remedy"
}

# Prints the packages for each of the given needs that is not met.
missing_packages() {
    local need
    for need in "$@"; do
        have "${need%% *}" || printf '%s ' "${need#* }"
    done
}

install_missing() {
    local packages apt=(env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=120)
    read -ra packages <<<"$(missing_packages "$@")"
    ((${#packages[@]})) || return 0
    have apt-get || die "install your distribution's equivalents of these packages: ${packages[*]}"
    if [[ $(id -u) != 0 ]]; then
        ask_for_sudo "${packages[@]}"
        apt=(sudo --preserve-env="http_proxy,https_proxy,no_proxy" "${apt[@]}")
    fi
    say "installing ${packages[*]}"
    # One broken repository fails the update, and need not stop the installation.
    "${apt[@]}" update >"$root/build/apt-update.log" 2>&1 ||
        say "warning: apt-get update failed; see $root/build/apt-update.log"
    quietly "$root/build/apt.log" "${apt[@]}" install -y --no-install-recommends "${packages[@]}"
    [[ -z $(missing_packages "$@") ]] ||
        die "installed, but still not found through PATH or pkg-config: $(missing_packages "$@")"
}

# configure FOLDER [CMAKE_ARG...]. LOCKSTEP_CMAKE_ARGS adds to the arguments.
configure() {
    local folder=$1 extra generator=()
    shift
    read -ra extra <<<"${LOCKSTEP_CMAKE_ARGS-}"
    mkdir -p "$folder"
    rm -f "$folder/.configured"
    # CMake refuses a cache that was made before the checkout moved.
    grep -qsxF "CMAKE_HOME_DIRECTORY:INTERNAL=$root" "$folder/CMakeCache.txt" || {
        rm -rf "$folder/CMakeCache.txt" "$folder/CMakeFiles"
        generator=(-G Ninja)
    }
    quietly "$folder/configure.log" cmake -S "$root" -B "$folder" "${generator[@]}" "${extra[@]}" "$@"
    configuration >"$folder/.configured"
}

configuration() {
    printf '%s\n' "$root ${LOCKSTEP_CMAKE_ARGS-}"
}

# Turns Ninja's output into one line, and into none when there is next to nothing to do.
show_progress() {
    local line shown='' start=$SECONDS
    while IFS= read -r line; do
        [[ $((SECONDS - start)) -ge 2 && $line =~ ^\[([0-9]+/[0-9]+)\] ]] || continue
        if [[ -t 2 ]]; then
            printf '\rlockstep: building %s\033[K' "${BASH_REMATCH[1]}" >&2
        elif [[ -z $shown ]]; then
            say "building in $1"
        fi
        shown=yes
    done
    [[ -z $shown || ! -t 2 ]] || printf '\r\033[K' >&2
}

# compile FOLDER TARGET
compile() {
    local log=$1/build.log
    NINJA_STATUS='[%f/%t] ' cmake --build "$1" --target "$2" --parallel "$(nproc)" 2>&1 |
        tee "$log" | show_progress "$1" && return
    grep -v '^\[[0-9]*/[0-9]*\]' "$log" | tail -n 40 >&2
    die "the build failed; all of its output is in $log"
}

have_gpu() {
    compgen -G '/dev/nvidia[0-9]*' >/dev/null || [[ -d /proc/driver/nvidia/gpus ]] ||
        [[ -e /usr/lib/wsl/lib/libcuda.so.1 ]]
}

# install_python FILE: puts a requirements file's packages into build/venv.
install_python() {
    local venv=$root/build/venv stamp
    stamp=$venv/.$(basename "$1")
    # A virtual environment survives neither a move nor the loss of its interpreter.
    if ! "$venv/bin/pip" --version >/dev/null 2>&1; then
        quietly "$root/build/venv.log" python3 -m venv --clear "$venv"
    fi
    cmp -s "$1" "$stamp" && return
    say "installing ${1#"$root"/} into $venv"
    # Python compiles a module when it first imports it, and most of these are never imported.
    quietly "$root/build/venv.log" "$venv/bin/pip" install --only-binary :all: --no-compile -r "$1"
    cp "$1" "$stamp"
}
