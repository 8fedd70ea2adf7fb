"""Wraps a gRPC channel so that each call ends when one of the caller's scopes does."""

from collections.abc import Callable
from typing import Any, Self, cast

import grpc

from yarn_gpu.client import scopes


def scoped(channel: grpc.Channel) -> grpc.Channel:
    return cast(grpc.Channel, _Channel(channel))


class _Channel:
    def __init__(self, channel: grpc.Channel) -> None:
        self._channel = channel
        self.unary_unary = _wrapping(channel.unary_unary, _OneReply)
        self.stream_unary = _wrapping(channel.stream_unary, _OneReply)
        self.unary_stream = _wrapping(channel.unary_stream, _ManyReplies)
        self.stream_stream = _wrapping(channel.stream_stream, _ManyReplies)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel, name)


def _wrapping(make: Callable[..., Any], wrap: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: wrap(make(*args, **kwargs))


class _OneReply:
    def __init__(self, method: Any) -> None:
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Only a future can be cancelled, but it costs gRPC a thread.
        if not scopes.any_open():
            return self._method(*args, **kwargs)
        return self.future(*args, **kwargs).result()

    def future(self, *args: Any, **kwargs: Any) -> "_Call":
        scopes.check()
        return _Call(self._method.future(*args, **kwargs))


class _ManyReplies:
    def __init__(self, method: Any) -> None:
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> "_Call":
        scopes.check()
        return _Call(self._method(*args, **kwargs))


class _Call:
    """A call in progress. Each wait checks the current scopes, because a stream may outlive one."""

    def __init__(self, call: Any) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with scopes.cancelling(self._call.cancel):
            return next(self._call)

    def result(self, timeout: float | None = None) -> Any:
        with scopes.cancelling(self._call.cancel):
            return self._call.result(timeout)
