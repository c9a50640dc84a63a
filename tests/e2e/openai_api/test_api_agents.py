"""Whole runs of an agent, in each of the three APIs."""

import concurrent.futures
import json
import re

import pytest
from agent_api import (
    ANTHROPIC_TOOLS,
    ASK,
    ASK_BOTH,
    CHAT_TOOLS,
    MESSAGES,
    RESPONSES,
    RESPONSES_TOOLS,
    Forecast,
    chat_result,
    openai_client,
    say,
)
from api_server import CHAT, COMPLETIONS, NAME, encode


def test_a_chats_tool_call_and_its_follow_up(agent):
    with openai_client(agent) as client:
        messages = [say("user", ASK)]
        first = client.chat.completions.create(model=NAME, messages=messages, tools=CHAT_TOOLS)
        (call,) = first.choices[0].message.tool_calls
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        messages += [first.choices[0].message, chat_result(call.id, "snowy")]
        second = client.chat.completions.create(model=NAME, messages=messages, tools=CHAT_TOOLS)
    assert second.choices[0].message.content == "It is snowy in Oslo."


def test_a_chats_typed_output(agent):
    with openai_client(agent) as client:
        reply = client.chat.completions.parse(
            model=NAME, messages=[say("user", "It is rainy in Lima.")], response_format=Forecast
        )
    forecast = reply.choices[0].message.parsed
    assert (forecast.city, forecast.sky) == ("Lima", "rainy")


# Each takes a turn: it adds the reply to the history, and then a result for each call.


def chat_turn(post, history, sky):
    body = {"messages": history, "tools": CHAT_TOOLS, "logprobs": True}
    choice = post(CHAT, body)["choices"][0]
    calls = choice["message"].get("tool_calls") or []
    history += [choice["message"], *(chat_result(call["id"], sky) for call in calls)]
    return choice


def responses_turn(post, history, sky):
    output = post(RESPONSES, {"input": history, "tools": RESPONSES_TOOLS})["output"]
    history += output
    history += [
        {"type": "function_call_output", "call_id": item["call_id"], "output": sky}
        for item in output
        if item["type"] == "function_call"
    ]
    return output


def anthropic_turn(post, history, sky):
    body = {"messages": history, "tools": ANTHROPIC_TOOLS, "thinking": {"type": "adaptive"}}
    content = post(MESSAGES, body)["content"]
    results = [
        {"type": "tool_result", "tool_use_id": block["id"], "content": sky}
        for block in content
        if block["type"] == "tool_use"
    ]
    history += [say("assistant", content), *([say("user", results)] if results else [])]
    return content


TURNS = {"chat": chat_turn, "responses": responses_turn, "anthropic": anthropic_turn}
# What the user says before each turn, and what a tool would answer after it.
SCRIPT = [(ASK, "snowy"), (None, ""), (ASK_BOTH, "rainy"), (None, ""), ("And Paris?", "sunny")]


class Run:
    """Five turns in each API. The chat's replies have their log-probabilities."""

    def __init__(self, server, seed):
        self.post = lambda path, body: server.post(path, body | {"seed": seed}).json()
        self.histories = {api: [] for api in TURNS}
        self.replies = {api: [] for api in TURNS}

    def turn(self, api, index):
        question, sky = SCRIPT[index]
        if question:
            self.histories[api].append(say("user", question))
        self.replies[api].append(TURNS[api](self.post, self.histories[api], sky))

    def alone(self):
        for api in TURNS:
            for index in range(len(SCRIPT)):
                self.turn(api, index)
        return self.replies


def call_ids(replies):
    return re.findall(r'"(call_[0-9A-Za-z]{24})"', json.dumps(replies))


@pytest.mark.cpu
def test_a_run_repeats_on_more_ranks_among_traffic_and_across_a_killed_rank(
    start, agent, agent_folder
):
    expected = Run(agent, seed=7).alone()
    ids = call_ids(expected["chat"])
    assert len(set(ids)) == 4
    assert call_ids(expected["responses"]) == call_ids(expected["anthropic"]) == ids
    assert expected["chat"][3]["message"]["content"] == "It is rainy in Lima."
    assert not set(ids) & set(call_ids(Run(agent, seed=8).alone()))

    traffic = {"prompt": "Other words.", "n": 3, "max_tokens": 16000, "ignore_eos": True}
    with (
        start("--tp", 2, "--max-num-batched-tokens", 64, model=agent_folder) as server,
        concurrent.futures.ThreadPoolExecutor(len(TURNS)) as pool,
        server.send(encode(COMPLETIONS, traffic)),
    ):
        server.await_load(3)
        run = Run(server, seed=7)
        for index in range(len(SCRIPT)):
            with server.frozen():  # So all three turns are open together.
                turns = [pool.submit(run.turn, api, index) for api in TURNS]
                server.await_load(3 + len(TURNS))
                if index == 2:
                    server.workers()[1].kill()
            for turn in turns:
                turn.result()
        assert "caught up" in server.log()
    assert run.replies == expected
