"""A seeded scheduler that does at random all that the API allows, and much that it does not.
Whatever it does, each sequence must get the bits that `lockstep generate` gives its request."""

import collections
import json
import random
import shutil
from dataclasses import dataclass, field

import checkpoints
import pytest
import serving
from serving import EXTERNAL, Code, admit, json_tops, step, tops

from lockstep import Refused, pb

PAGE, PAGES, SLOTS, STEP_TOKENS, VOCAB, MAX_LIVE = 4, 48, 6, 32, 2100, 9
FLAGS = [
    *("--block-size", PAGE, "--max-num-seqs", SLOTS),
    *("--max-num-batched-tokens", STEP_TOKENS),
]
UNKNOWN = 10**9

# A recurrent state is saved only for a prompt that is long enough, and only in available pages.
STATE_PAGES, PREAMBLE, RECURRENT_PAGES = 36, 160, 130


def pages(tokens):
    return -(-tokens // PAGE)


@dataclass
class Sequence:
    """What the replies so far say of a sequence."""

    prompt: list
    sampling: dict
    choice: int = 0
    moved: int = 0  # output tokens that came from a parent with other noise
    output: list = field(default_factory=list)  # of (token, logprob, top)
    scores: list = field(default_factory=list)
    computed: int = 0
    has_slot: bool = False
    forked: bool = False
    finish: int = 0

    @property
    def length(self):
        return len(self.prompt) + len(self.output)

    @property
    def tokens(self):
        return [token for token, _, _ in self.output]

    def batch_line(self):
        line = {"prompt": self.prompt + self.tokens[: self.moved], "n": self.choice + 1}
        counts = {
            name: max(self.sampling[name] - self.moved, 0) for name in ("max_tokens", "min_tokens")
        }
        return line | self.sampling | counts


@dataclass
class Plan:
    request: pb.StepRequest
    new: dict = field(default_factory=dict)
    codes: tuple = (Code.RESOURCE_EXHAUSTED,)  # that it may be refused with
    bad: bool = False


class RandomScheduler:
    def __init__(self, server, seed):
        self.server, self.rng = server, random.Random(seed)
        self.stems = [self.tokens(40) for _ in range(4)]
        self.live, self.all = {}, []
        self.flight = collections.deque()
        self.seen = collections.Counter()
        self.connect()
        info = self.client.info()
        self.lookahead, self.window = info.lookahead_tokens, info.sliding_window
        self.available = info.total_pages
        self.preamble = self.tokens(PREAMBLE if info.state_pages else 0)

    def connect(self):
        self.client = self.server.client()
        self.session = self.client.attach("random", take_over=True)
        self.steps = self.session.pipeline()

    def close(self):
        self.steps.close()
        self.client.close()

    def chance(self, probability):
        return self.rng.random() < probability

    def tokens(self, count):
        return self.rng.choices(range(VOCAB), k=count)

    def new_sequence(self):
        rng = self.rng
        prompt = rng.choice(self.stems)[: rng.randint(1, 40)] + self.tokens(rng.randint(0, 8))
        if self.preamble and self.chance(0.5):
            prompt = self.preamble + prompt
        sampling = {"seed": rng.getrandbits(62), "max_tokens": rng.randint(0, 24), "min_tokens": 0}
        for name, value in {
            "temperature": rng.choice([0, 0.5, 1.5]),
            "top_p": 0.75,
            "top_k": 20,
            "min_p": 0.0625,
            "repetition_penalty": 1.25,
            "frequency_penalty": 0.5,
            "min_tokens": sampling["max_tokens"] // 2,
            "logprobs": rng.randint(1, 3),
            "prompt_logprobs": 0,
            "cache_salt": "other",
        }.items():
            if self.chance(0.2):
                sampling[name] = value
        if self.chance(0.3):
            sampling |= {"stop_token_ids": [7], "logit_bias": {7: 7.0}}
        return Sequence(prompt, sampling, choice=rng.choice([0, 0, 0, 1]))

    def fork(self, parent):
        """A child, and how many of the parent's output tokens it starts with."""
        rng = self.rng
        count = rng.randint(0, max(len(parent.output) - bool(parent.finish), 0))
        sampling = {k: v for k, v in parent.sampling.items() if k != "prompt_logprobs"}
        child = Sequence(parent.prompt, sampling, parent.choice, parent.moved, forked=True)
        if count < parent.moved or self.chance(0.7):
            # A batch has to take these as prompt, which the frequency penalty does not count.
            count *= "frequency_penalty" not in sampling
            child.moved, child.choice = count, rng.randint(0, 2)
            if self.chance(0.5):
                sampling["seed"] = rng.getrandbits(62)
        child.output = parent.output[:count]
        return child, count

    def add_new(self, plan, parents):
        """Now and then with the id of a sequence that was released."""
        taken = {*self.live, *plan.new, *(i for earlier in self.flight for i in earlier.new)}
        new_id = self.rng.choice([i for i in range(40) if i not in taken])
        if parents and self.chance(0.3):
            parent_id = self.rng.choice(parents)
            parent = self.live[parent_id]
            new, count = self.fork(parent)
            fork = plan.request.fork.add(sequence_id=new_id, parent_id=parent_id)
            fork.choice_index, fork.output_tokens = new.choice, count
            if new.sampling["seed"] != parent.sampling["seed"]:
                fork.seed = new.sampling["seed"]
        else:
            new = self.new_sequence()
            plan.request.admit.add(
                sequence_id=new_id,
                prompt_token_ids=new.prompt,
                sampling=new.sampling,
                choice_index=new.choice,
            )
        plan.new[new_id] = new

    def plan(self):
        plan, rng = Plan(step()), self.rng
        request = plan.request
        known = dict(self.live)
        holders = {i for i, sequence in known.items() if sequence.has_slot}
        for earlier in self.flight:
            known |= earlier.new
            holders |= {run.sequence_id for run in earlier.request.run}
            holders -= {*earlier.request.preempt}
            known = {i: s for i, s in known.items() if i not in earlier.request.release}
        for i, sequence in list(known.items()):
            if self.chance(0.4 if sequence.finish else 0.004):
                request.release.append(i)
            elif self.chance(0.12 if self.available < 4 else 0.015):
                request.preempt.append(i)
            else:
                continue
            del known[i]
        if len(known) < MAX_LIVE and self.chance(0.5):
            self.add_new(plan, [i for i in known if i in self.live])
        known |= plan.new
        holders &= known.keys()

        budget = STEP_TOKENS
        for i in rng.sample(list(known), len(known)):
            left = max(known[i].length - known[i].computed, 1)
            tokens = min(rng.randint(1, left) if self.chance(0.7) else known[i].length, budget)
            if tokens and self.chance(0.85) and (i in holders or len(holders) < SLOTS):
                request.run.add(sequence_id=i, tokens=tokens)
                holders.add(i)
                budget -= tokens
        if not self.flight and self.worst_case(plan) <= self.available:
            plan.codes = ()
            self.seen["steps within the rule"] += 1
        if self.chance(0.03):
            self.spoil(plan)
        return plan

    def worst_case(self, plan):
        """The documented rule for pages, with no step in flight."""
        need = len(plan.request.fork)
        for run in plan.request.run:
            sequence = plan.new.get(run.sequence_id) or self.live[run.sequence_id]
            if sequence.computed == 0:
                need += pages(sequence.length + self.lookahead)
            else:
                reach = sequence.computed + run.tokens + self.lookahead
                need += pages(reach) - pages(sequence.computed)
        return need

    def spoil(self, plan):
        twice = admit(UNKNOWN, [1])
        more, code = self.rng.choice(
            [
                (step([(UNKNOWN, 1)]), Code.NOT_FOUND),
                (step(preempt=[UNKNOWN]), Code.NOT_FOUND),
                (step(admit=[twice, twice]), Code.ALREADY_EXISTS),
                (step([(UNKNOWN, 1)] * 2, admit=[twice]), Code.INVALID_ARGUMENT),
                (step(admit=[admit(UNKNOWN, [1, VOCAB])]), Code.INVALID_ARGUMENT),
                (step([(UNKNOWN, 40)], admit=[admit(UNKNOWN, [1] * 40)]), Code.INVALID_ARGUMENT),
            ]
        )
        plan.request.MergeFrom(more)
        plan.codes, plan.bad = (code,), True

    def take(self, reply):
        plan = self.flight.popleft()
        request = plan.request
        assert not plan.bad and reply.number == request.number
        for i in request.release:
            del self.live[i]
        for i in request.preempt:
            self.live[i].computed, self.live[i].has_slot = 0, False
        self.live |= plan.new
        self.all += plan.new.values()
        for fork in request.fork:
            child, parent = self.live[fork.sequence_id], self.live[fork.parent_id]
            if not self.window or child.length >= parent.length - 1:
                child.computed = min(parent.computed, child.length - 1)
        assert [r.sequence_id for r in reply.results] == [r.sequence_id for r in request.run]
        for result in reply.results:
            self.take_result(self.live[result.sequence_id], result)
        self.available = reply.available_pages
        self.seen.update(steps=1, forks=len(request.fork), preemptions=len(request.preempt))

    def take_result(self, sequence, result):
        if result.skipped:
            # It may have taken a slot before a later step released it.
            sequence.has_slot |= not sequence.finish
            self.seen["no-ops"] += 1
            return
        assert not sequence.finish
        assert len(result.top_logprobs) == len(result.token_ids) * ("logprobs" in sequence.sampling)
        assert len(result.prompt_logprobs.top_logprobs) == len(result.prompt_logprobs.logprobs)
        best = tops(result.top_logprobs) or [[]] * len(result.token_ids)
        sequence.output += zip(result.token_ids, result.logprobs, best, strict=True)
        sequence.scores += result.prompt_logprobs.logprobs
        sequence.computed, sequence.has_slot = result.computed_tokens, True
        sequence.finish = result.finish_reason
        assert result.length == sequence.length
        self.seen["prefix hits"] += result.cached_tokens > 0 and not sequence.forked
        self.seen["stops"] += result.finish_reason == pb.FINISH_REASON_STOP

    def receive(self):
        try:
            self.take(self.steps.receive())
        except Refused as refusal:
            assert refusal.code() in self.flight[0].codes, refusal.details()
            self.seen["bad steps" if self.flight[0].bad else "steps without room"] += 1
            self.flight.clear()
            self.check_listing()

    def check_listing(self):
        assert {s.sequence_id: (s.token_ids, s.finish_reason) for s in self.client.sequences()} == {
            i: (s.tokens, s.finish) for i, s in self.live.items()
        }

    def restart(self):
        """As after a crash: the steps in flight may or may not have been accepted."""
        self.close()
        self.connect()
        for reply in self.session.last_steps:
            if self.flight and reply.number == self.flight[0].request.number:
                self.take(reply)
        self.flight.clear()
        self.check_listing()
        self.seen["restarts"] += 1

    def run(self, steps):
        while self.seen["steps"] < steps:
            plan = self.plan()
            self.flight.append(plan)
            self.steps.send(plan.request)
            if self.chance(0.01):
                self.steps.reconnect()
                self.seen["reconnects"] += 1
            elif self.chance(0.005):
                self.restart()
            elif self.chance(0.002):
                self.client.clear_cache()
            in_flight = 0 if self.chance(0.2) else 1
            while len(self.flight) > in_flight:
                self.receive()
        while self.flight:
            self.receive()


STATE = -1  # in place of a cache group


def check_events(events, client):
    """Replays the run's events, which must leave the pages that a new snapshot has."""
    snapshot = []
    for last in client.cache_events():
        if last.kind == last.KIND_SNAPSHOT_END:
            break
        snapshot.append(
            (STATE if last.kind == last.KIND_STATE_STORED else last.cache_group, last.hash)
        )
    cached = set()
    for number, event in zip(range(1, last.number + 1), events, strict=False):
        assert event.number == number
        is_state = event.kind in (event.KIND_STATE_STORED, event.KIND_STATE_EVICTED)
        assert not is_state or (0, event.hash) in cached
        page = (STATE if is_state else event.cache_group, event.hash)
        if event.kind == event.KIND_STORED:
            assert event.first_page or (0, event.parent_hash) in cached
        if event.kind in (event.KIND_STORED, event.KIND_GROUP_STORED, event.KIND_STATE_STORED):
            assert page not in cached
            cached.add(page)
        elif event.kind in (event.KIND_EVICTED, event.KIND_GROUP_EVICTED, event.KIND_STATE_EVICTED):
            cached.remove(page)
        else:
            cached.clear()
    assert sorted(cached) == sorted(snapshot)
    parts = sum(group != STATE for group, _ in cached)
    assert -(-parts // len(client.info().cache_group_windows)) == client.load().cached_pages


def check_bits(sequences, results):
    results = iter(results)
    for sequence in sequences:
        choices = [next(results) for _ in range(sequence.choice + 1)]
        want = choices[-1]
        best = json_tops(want.get("top_logprobs", [[]] * len(want["token_ids"])))
        output = list(zip(want["token_ids"], want["logprobs"], best, strict=True))
        scores = choices[0].get("prompt_logprobs", [None])[1:]
        if sequence.finish:
            assert pb.FinishReason.Name(sequence.finish).lower().endswith(want["finish_reason"])
        else:
            output = output[: len(sequence.output) - sequence.moved]
            scores = scores[: len(sequence.scores)]
        assert (sequence.output[sequence.moved :], sequence.scores) == (output, scores)


def draft_flags(model, folder):
    """The draft is the model with slower RoPE, and so is often right."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 20000}))
    return ["--draft-model", folder, "--fixed-speculation"]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("ranks", "steps", "drafts", "cache"),
    [
        (1, 1500, False, "full"),
        *(pytest.param(ranks, 5000, False, "full", marks=pytest.mark.slow) for ranks in (1, 2, 4)),
        (1, 1000, True, "full"),
        pytest.param(2, 1000, True, "full", marks=pytest.mark.slow),
        (1, 1500, False, "groups"),
        pytest.param(2, 1000, True, "groups", marks=pytest.mark.slow),
        (1, 700, True, "recurrent"),
    ],
)
def test_any_schedule_gives_the_bits_of_a_batch(
    lockstep, model, tmp_path, ranks, steps, drafts, cache
):
    total, set_aside = PAGES, 0
    if cache == "groups":
        variant = checkpoints.with_windowed_layers(serving.TINY, 7)
        model = checkpoints.write(variant, tmp_path / "mixed")
        total = PAGES // 2  # Windows free so much that PAGES would never run out.
    if cache == "recurrent":
        model = checkpoints.write(checkpoints.TINY_RECURRENT, tmp_path / "recurrent")
        total, set_aside = RECURRENT_PAGES, SLOTS * STATE_PAGES
    flags = [*EXTERNAL, *FLAGS, "--num-gpu-blocks-override", total + set_aside, "--tp", ranks]
    flags += ["--max-model-len", 80 + (PREAMBLE if set_aside else 0)]
    flags += draft_flags(model, tmp_path / "draft") if drafts else []
    with serving.serve(lockstep, model, tmp_path, *flags) as server, server.client() as watcher:
        assert watcher.info().tensor_parallel_size == ranks
        events = watcher.cache_events()
        assert next(events) == pb.CacheEvent(kind=pb.CacheEvent.KIND_SNAPSHOT_END)
        scheduler = RandomScheduler(server, seed=ranks + steps)
        scheduler.run(steps)
        scheduler.session.step(step(release=scheduler.live))
        scheduler.close()
        load = watcher.load()
        assert (load.used_pages, load.available_pages, load.running_sequences) == (0, total, 0)
        if drafts:
            counts = load.acceptance_total
            # Both outcomes must be common. The rate varies, since a restart races the last step.
            assert 0.1 < counts.accepted_tokens / counts.draft_tokens < 0.9
        check_events(events, watcher)

    print(scheduler.seen, len(scheduler.all), "sequences")
    assert len(scheduler.seen) == 11 and all(scheduler.seen.values()), scheduler.seen
    lines = [sequence.batch_line() for sequence in scheduler.all]
    check_bits(scheduler.all, lockstep.generate(model, lines))
