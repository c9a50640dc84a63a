# shellcheck shell=bash
# What bare.sh runs inside a root. The first argument names a function.
set -euo pipefail
checkout=/src/lockstep
model=HuggingFaceTB/SmolLM2-135M-Instruct

# expect_paris COMMAND...
expect_paris() {
    local text
    text=$("$@")
    printf '%s\n' "$text"
    [[ $text == *Paris* ]]
}

# generate LOCKSTEP...
generate() {
    expect_paris "$@" generate "$model" "The capital of France is" --tp 2 --temperature 0 \
        --max-tokens 8
}

apt_install() {
    { apt-get update && apt-get install -y --no-install-recommends "$@"; } >/tmp/apt.log 2>&1 ||
        { tail -n 40 /tmp/apt.log && false; }
}

readme() {
    cd "$checkout" || return
    bash -c "$(grep -m 1 '^launch/run generate' README.md)" | grep .
}

run_tests() {
    cd "$checkout" || return
    tests/run "$@"
}

use_installation() {
    rm -rf /opt/first /opt/moved
    cmake --install "$checkout/build" --prefix /opt/first >/dev/null
    mv /opt/first /opt/moved
    mount -t tmpfs tmpfs /src # hides the checkout
    generate /opt/moved/bin/lockstep
}

use_python() {
    local source
    apt_install git
    rm -rf /tmp/wheels /tmp/grpc
    "$checkout/build/venv/bin/pip" wheel --quiet --no-deps --wheel-dir /tmp/wheels "$checkout/python"
    /opt/moved/bin/lockstep serve "$model" --tp 2 --uds /tmp/http --grpc unix:/tmp/grpc \
        >/tmp/serve.log 2>&1 &
    for source in /tmp/wheels/*.whl "git+file://$checkout#subdirectory=python"; do
        python3 -m venv --clear /tmp/venv
        /tmp/venv/bin/pip install --quiet "$source"
        until grep -q 'ready to serve' /tmp/serve.log; do
            kill -0 $! || { cat /tmp/serve.log && false; }
            sleep 1
        done
        expect_paris /tmp/venv/bin/python -c '
from lockstep import Client, pb
greedy = pb.SamplingParams(temperature=0, max_tokens=8)
with Client("unix:/tmp/grpc") as client:
    replies = client.generate(pb.GenerateRequest(prompt="The capital of France is", sampling=greedy))
    print("".join(reply.text for reply in replies))'
    done
    kill $!
    wait $!
}

make_package() {
    "$checkout/deploy/package.sh"
}

use_package() {
    apt_install /tmp/lockstep.deb ca-certificates
    useradd --create-home user
    generate runuser -u user -- lockstep
    ldconfig -p | grep liblockstep_kernels
    dpkg --purge lockstep
    [[ -z $(find /usr -name '*lockstep*') ]]
}

"$@"
