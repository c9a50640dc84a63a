#!/usr/bin/env bash
# Installs what is missing, and checks the Debian package, the manual page, the completions and each
# file in deploy/ with its own validator. For Debian and Ubuntu.
set -euo pipefail
root=$(dirname "$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")")
# shellcheck source=launch/setup.sh
source "$root/launch/setup.sh"
cd "$root"
tools=$root/build/venv/bin
promtool=$root/build/prometheus/usr/bin/promtool
failed=()

# Installing the package would start a Prometheus server.
unpack_prometheus() (
    mkdir -p build/prometheus
    cd build/prometheus
    quietly download.log apt-get download prometheus
    dpkg-deb --extract prometheus_*.deb .
)

prepare() {
    install_missing "${test_needs[@]}" "fish fish" "lintian lintian" "mandoc mandoc" \
        "shellcheck shellcheck" "systemd-analyze systemd" "zsh zsh"
    install_python "$root/tests/requirements.txt"
    install_python "$root/tests/deploy/requirements.txt"
    [[ -e $promtool ]] || unpack_prometheus
}

# The validator wants the unit's program to exist, and exits with 0 after some of its complaints.
verify_unit() {
    local unit=build/lockstep.service
    sed "s|^ExecStart=lockstep|ExecStart=\"$root/build/bin/lockstep\"|" deploy/lockstep.service >$unit
    systemd-analyze verify --man=no $unit 2>build/unit.log && ! grep lockstep build/unit.log && return
    cat build/unit.log && false
}

check() {
    say "${*#"$root"/}"
    "$@" || failed+=("${1##*/}")
}

locked prepare
package=$(deploy/package.sh)

check lintian --allow-root --fail-on error "$package"
check mandoc -T lint build/share/man/man1/lockstep.1
check shellcheck --external-sources build/share/bash-completion/completions/lockstep deploy/*.sh
check "$tools/hadolint" deploy/Dockerfile
check verify_unit
check "$tools/kubernetes-validate" --strict deploy/kubernetes/*.yaml
check "$promtool" check rules --lint-fatal deploy/alerts.yaml
check "$promtool" test rules tests/deploy/alerts.yaml
check env LOCKSTEP_BUILD=build "$tools/python" -m pytest -q tests/e2e/deploy # now with zsh and fish

((${#failed[@]} == 0)) || die "these found problems: ${failed[*]}"
say "all validators passed"
