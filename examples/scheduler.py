#!/usr/bin/env python3
"""An external scheduler: continuous batching with chunked prefill, priorities and preemption.

    lockstep serve MODEL --grpc localhost:50051 --scheduler external &
    echo '{"prompt": "Once upon a time", "max_tokens": 20}' | examples/scheduler.py localhost:50051

Each input line has a prompt (text or token ids), any fields of SamplingParams, and a priority
(lower runs first). A line is printed as each finishes. docs/step-api.md walks through this file.
"""

import argparse
import bisect
import heapq
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

import grpc
from google.protobuf.json_format import ParseDict

from lockstep import Client, pb


@dataclass(order=True, slots=True)
class Job:
    """One sequence. Jobs rank by priority, and then by id, which counts arrivals."""

    priority: int
    id: int
    admit: pb.Admit | None  # until it is sent
    length: int  # of the prompt and the output that we have heard of
    computed: int = 0  # tokens that we have asked for since it last started
    running: bool = False
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str = ""


class Scheduler:
    def __init__(self, client: Client) -> None:
        self.info = client.info()
        self.session = client.attach("examples/scheduler.py", take_over=True)
        # A scheduler before us may have left sequences. We could carry on with them, but drop them.
        left = [sequence.sequence_id for sequence in client.sequences(omit_token_ids=True)]
        self.session.step(pb.StepRequest(release=left))

        self.page_size, self.total_pages = self.info.page_size, self.info.total_pages
        # When a step is planned, the one in flight may yet add to a job's length.
        self.unheard = 1 + 2 * self.info.lookahead_tokens
        self.jobs: dict[int, Job] = {}
        self.waiting: list[Job] = []  # a heap
        self.running: list[Job] = []  # in order of rank
        self.finished: list[int] = []  # to release
        self.arrivals = 0

    def submit(self, prompt: list[int], sampling: pb.SamplingParams, priority: int = 0) -> Job:
        """Queues a request. It may be called while `run` is under way."""
        self.arrivals += 1
        admit = pb.Admit(sequence_id=self.arrivals, prompt_token_ids=prompt, sampling=sampling)
        job = self.jobs[self.arrivals] = Job(priority, self.arrivals, admit, len(prompt))
        heapq.heappush(self.waiting, job)
        return job

    def pages(self, job: Job) -> int:
        """The most pages that a job can hold after the next step, if it shares none."""
        return min(-(-(job.length + self.unheard) // self.page_size), self.total_pages)

    def window_chunk(self) -> int | None:
        """The tokens that fit beside a job that relies on sliding windows, if one is running.

        Such a job is charged the whole cache, so it is alone. It frees pages only as results come.
        """
        info, cache = self.info, self.total_pages * self.page_size
        if info.limits.max_model_len + info.lookahead_tokens <= cache:
            return None  # Without a window, the server allows no longer context.
        if all(self.pages(job) < self.total_pages for job in self.running):
            return None
        length = max(job.length for job in self.running) + self.unheard
        # A page more, as a window may start inside one, and a token each for forks and drafts.
        held = [
            min(max(window, self.page_size) + self.page_size + 2, length) if window else length
            for window in info.cache_group_windows
        ]
        # Each cache group has an equal part of every page, and the chunk may end inside one.
        return max(cache - sum(held) // len(held) - self.page_size - info.lookahead_tokens, 1)

    def preempt_last(self, step: pb.StepRequest) -> int:
        """Takes the worst running job off the device, and returns the pages that this frees."""
        job = self.running.pop()
        job.running, job.computed = False, 0
        step.preempt.append(job.id)
        heapq.heappush(self.waiting, job)
        return self.pages(job)

    def start_jobs(self, step: pb.StepRequest, free: int) -> None:
        """Starts waiting jobs in order of rank, for as long as the step has work to give them."""
        limits = self.info.limits
        slots = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        while self.waiting and self.waiting[0].id not in step.preempt:
            job = self.waiting[0]
            if job.finish_reason:  # The step in flight finished it just as it was preempted.
                heapq.heappop(self.waiting)
                continue
            place = bisect.bisect(self.running, job)
            ahead = sum(other.length - other.computed or 1 for other in self.running[:place])
            if ahead >= limits.max_num_batched_tokens:
                return
            # A page for each to grow into, or the job would soon be preempted again.
            if len(self.running) < slots and self.pages(job) + len(self.running) <= free:
                self.running.insert(place, heapq.heappop(self.waiting))
                job.running = True
                free -= self.pages(job)
            elif place < len(self.running):
                free += self.preempt_last(step)
            else:
                return

    def plan(self) -> pb.StepRequest:
        step = pb.StepRequest(release=self.finished)
        self.finished = []

        free = self.total_pages - sum(map(self.pages, self.running))
        while free < 0:
            free += self.preempt_last(step)
        self.start_jobs(step, free)

        # A job that decodes gets 1 token, and a prefill a chunk of what the budget has left.
        budget = self.info.limits.max_num_batched_tokens
        budget = min(self.window_chunk() or budget, budget)
        for job in self.running:
            if job.admit is not None:
                step.admit.append(job.admit)
                job.admit = None
            if tokens := min(job.length - job.computed or 1, budget):
                step.run.add(sequence_id=job.id, tokens=tokens)
                job.computed = min(job.computed + tokens, job.length)
                budget -= tokens
        return step

    def take(self, reply: pb.StepResponse) -> list[Job]:
        """Takes in a step's results, and returns the jobs that it finished."""
        done = []
        for result in reply.results:
            if result.skipped:
                continue
            job = self.jobs[result.sequence_id]
            job.token_ids.extend(result.token_ids)
            job.logprobs.extend(result.logprobs)
            job.length = result.length
            if job.running:  # After a prefix hit, it is further on than we asked for.
                job.computed = max(job.computed, result.computed_tokens)
            if result.finish_reason:
                job.finish_reason = pb.FinishReason.Name(result.finish_reason)
                done.append(self.jobs.pop(job.id))
        if done:
            self.running = [job for job in self.running if not job.finish_reason]
            self.finished += [job.id for job in done]
        return done

    def run(self) -> Iterator[Job]:
        """Runs until all jobs have finished, and yields each as it does."""
        with self.session.pipeline() as steps:
            while self.jobs or self.finished or steps.in_flight:
                while steps.in_flight < 2 and (self.jobs or self.finished):
                    if steps.in_flight and self.window_chunk():
                        break
                    steps.send(self.plan())
                yield from self.take(steps.receive())


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs the JSON lines of standard input.")
    parser.add_argument("target", help="the server's --grpc address")
    target = parser.parse_args().target

    with Client(target, api_key=os.environ.get("LOCKSTEP_API_KEY")) as client:
        scheduler = Scheduler(client)
        for request in map(json.loads, filter(str.strip, sys.stdin)):
            prompt, priority = request.pop("prompt"), request.pop("priority", 0)
            tokens = client.tokenize(prompt) if isinstance(prompt, str) else prompt
            scheduler.submit(tokens, ParseDict(request, pb.SamplingParams()), priority)
        for job in scheduler.run():
            text = client.detokenize(job.token_ids) if scheduler.info.has_tokenizer else ""
            result = {"id": job.id, "text": text, "finish_reason": job.finish_reason}
            print(json.dumps({**result, "token_ids": job.token_ids, "logprobs": job.logprobs}))


if __name__ == "__main__":
    try:
        main()
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")
