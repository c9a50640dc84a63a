"""The installed completions, each in its own shell."""

import os
import pty
import re
import select
import shlex
import shutil
import subprocess

import pytest

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

# Tab inserts every match, and Ctrl-T prints the line between brackets and clears it.
BASH = r"""
source {share}/bash-completion/completions/lockstep
bind '"\t": insert-completions'
bind -x '"\C-t": printf "\x3c%s\x3e" "$READLINE_LINE"; READLINE_LINE='
"""
ZSH = r"""
fpath=({share}/zsh/site-functions $fpath); autoload compinit; compinit -u -D
every() {{ _main_complete; compstate[insert]=all; compstate[list]= }}
bindkey -e; zle -C every complete-word every; bindkey '^I' every
show() {{ printf '\x3c%s\x3e' "$BUFFER"; BUFFER= }}; zle -N show; bindkey '^T' show
"""


class Terminal:
    def __init__(self, command, setup, folder):
        self.keyboard, device = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command],
            cwd=folder,
            env={"PATH": os.environ["PATH"], "TERM": "dumb", "PS1": "$ ", "INPUTRC": os.devnull},
            **dict.fromkeys(("stdin", "stdout", "stderr"), device),
        )
        os.close(device)
        (folder / ".setup").write_text(f"{setup}\nPS1='<'ready'>'")
        self.type(f"source {shlex.quote(str(folder))}/.setup\n", "ready")

    def type(self, keys, start):
        os.write(self.keyboard, keys.encode())
        screen = ""
        while not (shown := re.search(f"<({start}.*?)>", screen)):
            assert select.select([self.keyboard], [], [], 120)[0], screen
            screen += os.read(self.keyboard, 1 << 16).decode()
        return shown[1]

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)


@pytest.fixture(scope="module", params=["bash", "zsh", "fish"])
def complete(request, prefix, tmp_path_factory):
    """complete("serve --po") is the set of words that the shell offers for the last one."""
    if not shutil.which(request.param):
        pytest.skip(f"{request.param} is not installed; tests/deploy/validate.sh installs it")
    folder, share = tmp_path_factory.mktemp(request.param), shlex.quote(str(prefix / "share"))
    (folder / "model").mkdir()
    (folder / "more.jsonl").touch()

    def tidy(words):
        return {word.rstrip("/=").split("=")[-1] for word in words}

    def in_fish(line):
        script = f"source {share}/fish/vendor_completions.d/lockstep.fish; complete -C $argv[1]"
        command = ["fish", "--no-config", "-c", script, f"lockstep {line}"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
        assert done.stderr == ""
        return tidy(offer.split("\t")[0] for offer in done.stdout.splitlines())

    def in_terminal(line):
        words = terminal.type(f"lockstep {line}\t\x14", "lockstep").split()
        return tidy(words[1 + line.count(" ") :])

    if request.param == "fish":
        yield in_fish
        return
    command, setup = (["bash", "--norc"], BASH) if request.param == "bash" else (["zsh", "-f"], ZSH)
    terminal = Terminal(command, setup.format(share=share), folder)
    yield in_terminal
    terminal.close()


def test_every_command_and_flag_is_offered(complete, flags):
    assert complete("") == set(flags)
    for command in flags:
        assert complete(f"{command} -") == flags[command]


CASES = {
    "a command's start": ("ver", {"verify"}),
    "before any command": ("--v", {"--version"}),
    "a model is a folder": ("serve mo", {"model"}),
    "after a switch": ("serve --enforce-eager mo", {"model"}),
    "a file": ("generate model --input mo", {"model", "more.jsonl"}),
    "a folder": ("generate --download-dir mo", {"model"}),
    "a choice": ("chat model --device ", {"auto", "cpu", "cuda"}),
    "a choice after =": ("chat model --device=c", {"cpu", "cuda"}),
    "a number": ("serve model --port ", set()),
}


@pytest.mark.parametrize("name", CASES)
def test_what_is_offered(complete, name):
    line, offers = CASES[name]
    assert complete(line) == offers
