"""One method for each call. A call that fails raises grpc.RpcError."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

import grpc

from lockstep.steps import Metadata, Session
from lockstep.v1 import lockstep_pb2 as pb
from lockstep.v1.lockstep_pb2_grpc import LockstepStub

if TYPE_CHECKING:
    from grpc import _CallIterator

Reply = TypeVar("Reply")

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # Without pings, a stream to a host that has gone away would wait for ever.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def _replies(call: _CallIterator[Reply]) -> Generator[Reply, None, None]:
    try:
        yield from call
    finally:
        call.cancel()


class Client:
    """A connection to `lockstep serve --grpc ADDRESS`. Any number of threads may share one.

    `target` is "HOST:PORT", "unix:PATH", or a channel of your own, such as one with TLS.
    `timeout` is the deadline, in seconds, of each call that does not stream.
    """

    def __init__(
        self, target: str | grpc.Channel, api_key: str | None = None, timeout: float | None = None
    ) -> None:
        if isinstance(target, str):
            target = grpc.insecure_channel(target, CHANNEL_OPTIONS)
        self.channel = target
        self.stub = LockstepStub(target)
        self.metadata: Metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self.timeout = timeout

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the channel, and cancels its calls."""
        self.channel.close()

    def info(self) -> pb.InfoResponse:
        return self.stub.Info(pb.InfoRequest(), self.timeout, self.metadata)

    def load(self) -> pb.LoadResponse:
        return self.stub.Load(pb.LoadRequest(), self.timeout, self.metadata)

    def attach(self, name: str = "", *, take_over: bool = False) -> Session:
        """Becomes the scheduler of a server that runs with --scheduler external."""
        request = pb.AttachRequest(name=name, take_over=take_over)
        reply = self.stub.Attach(request, self.timeout, self.metadata)
        return Session(self.stub, reply, self.metadata, self.timeout)

    def sequences(self, *, omit_token_ids: bool = False) -> Iterator[pb.Sequence]:
        """All live sequences, in order of id, however many calls that takes."""
        request = pb.SequencesRequest(omit_token_ids=omit_token_ids)
        while True:
            reply = self.stub.Sequences(request, self.timeout, self.metadata)
            yield from reply.sequences
            if not reply.next_id:
                return
            request.first_id = reply.next_id

    def match_prefix(
        self, token_ids: Iterable[int], cache_salt: str = ""
    ) -> pb.MatchPrefixResponse:
        request = pb.MatchPrefixRequest(token_ids=token_ids, cache_salt=cache_salt)
        return self.stub.MatchPrefix(request, self.timeout, self.metadata)

    def cache_events(
        self, *, omit_snapshot: bool = False, include_token_ids: bool = False
    ) -> Generator[pb.CacheEvent, None, None]:
        """The snapshot and then each change, until the generator is closed."""
        request = pb.CacheEventsRequest(
            omit_snapshot=omit_snapshot, include_token_ids=include_token_ids
        )
        for reply in _replies(self.stub.CacheEvents(request, metadata=self.metadata)):
            yield from reply.events

    def clear_cache(self) -> int:
        """Empties the prefix cache, and returns the number of pages that it had."""
        request = pb.ClearCacheRequest()
        return self.stub.ClearCache(request, self.timeout, self.metadata).cleared_pages

    def pause(
        self, mode: pb.PauseMode.ValueType = pb.PAUSE_MODE_ABORT, *, keep_cache: bool = False
    ) -> pb.ControlState:
        """This and the next six need --enable-weight-updates."""
        request = pb.PauseRequest(mode=mode, keep_cache=keep_cache)
        return self.stub.Pause(request, self.timeout, self.metadata)

    def resume(self) -> pb.ControlState:
        return self.stub.Resume(pb.ResumeRequest(), self.timeout, self.metadata)

    def sleep(
        self, mode: pb.PauseMode.ValueType = pb.PAUSE_MODE_ABORT, *, drop_weights: bool = False
    ) -> pb.ControlState:
        request = pb.SleepRequest(mode=mode, drop_weights=drop_weights)
        return self.stub.Sleep(request, self.timeout, self.metadata)

    def wake_up(self, *, only_weights: bool = False) -> pb.ControlState:
        request = pb.WakeUpRequest(only_weights=only_weights)
        return self.stub.WakeUp(request, self.timeout, self.metadata)

    def update_weights_from_disk(self, model_path: str, version: str = "") -> pb.ControlState:
        request = pb.UpdateWeightsFromDiskRequest(model_path=model_path, weight_version=version)
        return self.stub.UpdateWeightsFromDisk(request, self.timeout, self.metadata)

    def abort_requests(self, request_ids: Iterable[str] = ()) -> int:
        """Ends those requests, or else all, and returns how many were open."""
        request = pb.AbortRequestsRequest(request_ids=request_ids)
        return self.stub.AbortRequests(request, self.timeout, self.metadata).aborted

    def control_state(self) -> pb.ControlState:
        return self.stub.GetControlState(pb.GetControlStateRequest(), self.timeout, self.metadata)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        request = pb.TokenizeRequest(text=text, add_special_tokens=add_special_tokens)
        return list(self.stub.Tokenize(request, self.timeout, self.metadata).token_ids)

    def detokenize(self, token_ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, skip_special_tokens=skip_special_tokens)
        return self.stub.Detokenize(request, self.timeout, self.metadata).text

    def generate(
        self, request: pb.GenerateRequest, timeout: float | None = None
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Streams an answer. Closing the generator cancels the request."""
        return _replies(self.stub.Generate(request, timeout, self.metadata))
