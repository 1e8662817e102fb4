"""OpenTelemetry spans, if the program has set a tracer provider. Otherwise nothing is imported.

A span holds no code, output, key, env or metadata, and of an error only its class.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

Value = str | int | float | None
SetAttributes = Callable[..., None]


def _ignore(**attributes: Value) -> None:
    pass


_NO_SPAN = contextlib.nullcontext(_ignore)


def _provider() -> TracerProvider | None:
    trace: Any = sys.modules.get("opentelemetry.trace")
    if not hasattr(trace, "get_tracer_provider"):  # another thread may still be importing it
        return None
    provider: TracerProvider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else provider


def span(name: str, **attributes: Value) -> contextlib.AbstractContextManager[SetAttributes]:
    """Entering it gives a function that adds attributes, as keywords."""
    provider = _provider()
    return _span(provider, name, attributes) if provider else _NO_SPAN


@contextlib.contextmanager
def _span(
    provider: TracerProvider, name: str, attributes: dict[str, Value]
) -> Iterator[SetAttributes]:
    from opentelemetry.trace import StatusCode

    with provider.get_tracer("kernelpool").start_as_current_span(
        f"kernelpool.{name}", record_exception=False, set_status_on_exception=False
    ) as current:

        def set_attributes(**more: Value) -> None:
            current.set_attributes({f"kernelpool.{k}": v for k, v in more.items() if v is not None})

        set_attributes(**attributes)
        try:
            yield set_attributes
        except Exception as error:
            current.set_attribute("error.type", type(error).__name__)
            current.set_status(StatusCode.ERROR)
            raise


def _propagator() -> TraceContextTextMapPropagator:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()


def headers() -> dict[str, str]:
    """Those that let a service continue the current trace."""
    found: dict[str, str] = {}
    if _provider():
        _propagator().inject(found)
    return found


@contextlib.contextmanager
def continued(request_headers: Iterable[tuple[bytes, bytes]]) -> Iterator[None]:
    """Spans that begin inside belong to the trace that the headers name, or else to a new one."""
    if not _provider():
        yield
        return
    from opentelemetry import context

    given = {name.decode("latin-1"): value.decode("latin-1") for name, value in request_headers}
    token = context.attach(_propagator().extract(given))
    try:
        yield
    finally:
        context.detach(token)
