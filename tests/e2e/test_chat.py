"""`generate --chat`, and `lockstep chat` through a pipe and through a terminal."""

import contextlib
import fcntl
import os
import pty
import select
import shutil
import signal
import termios

import checkpoints
import pytest

SAMPLING = ["--temperature", 0, "--ignore-eos"]
SHORT = [*SAMPLING, "--max-tokens", 12]
ONLY_X = [*SAMPLING, "--logit-bias", f'{{"{ord("x")}": 100}}']


def message(role, content):
    return {"role": role, "content": content}


@pytest.fixture(scope="module")
def reply(lockstep, checkpoint):
    """The answer to a list of messages, by a batch file."""
    return lambda *messages: lockstep.generate(
        checkpoint("llama"), [{"messages": messages}], *SHORT
    )[0]["text"]


def test_generate_turns_prompts_into_messages(lockstep, checkpoint):
    system, user = message("system", "Be brief."), message("user", "Hi")
    requests = [{"prompt": "Hi"}, {"messages": [system, user]}, {"messages": [user]}]
    requests += [{"messages": [message("system", "Be long."), user]}]
    flags = ["--chat", "--system-prompt", "Be brief.", *SHORT]
    *chats, ids = lockstep.generate(checkpoint("llama"), [*requests, {"prompt": [7, 8]}], *flags)
    turned, spelt_out, led, own = (result["prompt_token_ids"] for result in chats)
    assert turned == spelt_out == led != own and own.count(turned[0]) == 3  # one BOS a turn
    assert ids["prompt_token_ids"] == [7, 8]
    done = lockstep.run("generate", checkpoint("llama"), "Hi", *flags, encoding=None)
    assert done.stdout.decode() == chats[0]["text"] + "\n"


def test_an_answer_that_breaks_off_fails_a_chat_that_nobody_watches(lockstep, tmp_path):
    variant = checkpoints.Variant(layers=1, heads=2, ffn=64, vocab=300)
    model, tensors = checkpoints.write(variant, tmp_path), checkpoints.make_tensors(variant, 0)
    tensors["model.norm.weight"] *= float("nan")
    checkpoints.write_weights(model, tensors)
    assert "broke off" in lockstep.run("chat", model, input="Hi\n", status=1).stderr


def test_each_line_of_a_pipe_is_a_turn_of_one_conversation(lockstep, checkpoint, reply):
    start = [message("system", "Be brief."), message("user", "Hi")]
    first = reply(*start)
    second = reply(*start, message("assistant", first), message("user", "Why?"))
    flags = ["--system-prompt", "Be brief.", *SHORT]
    lines = b"\xef\xbb\xbfHi\r\n\nWhy?\n/clear\nHi"
    done = lockstep.run("chat", checkpoint("llama"), *flags, input=lines, encoding=None)
    assert done.stdout.decode() == f"{first}\n{second}\n{first}\n"
    assert first != second and b"cut at --max-tokens" in done.stderr


@pytest.mark.parametrize(
    ("line", "cause"), [(b"\xff\n", b"not valid UTF-8"), (b"\x01" * 3000, b"context is full")]
)
def test_a_refused_line_ends_a_pipe(lockstep, checkpoint, line, cause):
    done = lockstep.run("chat", checkpoint("llama"), input=line, encoding=None, status=1)
    assert cause in done.stderr


@pytest.mark.parametrize("command", [["chat"], ["generate", "--chat", "--input", "-"]])
def test_a_model_without_a_template_is_refused(lockstep, checkpoint, tmp_path, command):
    model = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    (model / "tokenizer_config.json").write_text("{}")
    (model / "chat_template.jinja").unlink(missing_ok=True)
    assert "--chat-template" in lockstep.run(*command, model, input="", status=1).stderr


class Terminal:
    def __init__(self, process, fd):
        self.process, self.fd, self.unread = process, fd, b""

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def until(self, text):
        """What is shown before the next `text`."""
        while text.encode() not in self.unread:
            assert select.select([self.fd], [], [], 60)[0], f"no {text!r} in {self.unread!r}"
            self.unread += os.read(self.fd, 4096).replace(b"\r", b"")
        before, self.unread = self.unread.split(text.encode(), 1)
        return before.decode()

    def ask(self, keys):
        self.type(keys)
        return self.until("\n> ")


@pytest.fixture
def terminal(lockstep, checkpoint):
    """Starts a chat on its own controlling terminal, which does not echo, and awaits its prompt."""

    def take_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def start(*flags, model=None):
        ours, theirs = pty.openpty()
        stack.callback(os.close, ours)
        modes = termios.tcgetattr(theirs)
        modes[3] = modes[3] & ~termios.ECHO | termios.NOFLSH
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
        options = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        options |= {"start_new_session": True, "preexec_fn": take_terminal}
        model = model or checkpoint("llama")
        process = stack.enter_context(lockstep.start("chat", model, *flags, **options))
        stack.callback(process.kill)
        os.close(theirs)
        chat = Terminal(process, ours)
        chat.until("\n> ")
        return chat

    with contextlib.ExitStack() as stack:
        yield start


def test_ctrl_c_stops_the_answer_and_ctrl_d_the_chat(terminal, tmp_path):
    model = checkpoints.write(checkpoints.Variant(positions=65536), tmp_path)
    chat = terminal(*ONLY_X, model=model)
    for _ in range(2):
        chat.type("Go on\n")
        chat.until("x")
        assert set(chat.ask("\x03")) <= {"x"}  # Running to its end would have brought a warning.
    assert "Ctrl-D ends" in chat.ask("\x03")
    chat.type("\x04")
    assert chat.process.wait(60) == 0


def test_a_full_context_is_explained_and_can_be_cleared(terminal):
    chat = terminal(*ONLY_X, "--max-model-len", 100)
    first = chat.ask("Hi\n")
    assert first.startswith("xxx") and "context of 100 tokens is full" in first
    assert "Type /clear" in chat.ask("More\n")
    chat.type("/clear\n")
    chat.until("> ")
    assert chat.ask("Hi\n") == first
    chat.process.terminate()
    assert chat.process.wait(60) == -signal.SIGTERM


def test_a_paste_is_one_message_and_a_refused_one_is_forgotten(terminal, reply):
    chat = terminal(*SHORT, "--max-model-len", 200, "--log-level", "warning")
    assert "context is full" in chat.ask("~`" * 200 + "\n")
    want = reply(message("user", "if a:\n\n    b"))
    assert chat.ask("if a:\n\n    b\n") == "".join(c for c in want if c >= " " or c in "\n\t")


def test_the_model_cannot_send_escape_sequences(terminal):
    flags = [*SHORT, "--logit-bias", '{"27": 100}', "--log-level", "warning"]
    assert terminal(*flags).ask("Hi\n") == ""
