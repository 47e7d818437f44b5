"""Traces as OpenTelemetry spans, under the span that was current when the request was made."""

import time

from .extras import needs_extra
from .tracing import Span, Trace, Tracing

with needs_extra("telemetry"):
    from opentelemetry import trace as otel
    from opentelemetry.context import Context

_STAGES = {"queue": ("queue_start", "compute_start"), "compute": ("compute_start", "compute_end")}


def tracing(provider: otel.TracerProvider | None = None, *, every: int = 1) -> Tracing:
    """For `Server(tracing=...)`, or one request's `trace=`."""
    tracer = otel.get_tracer("asynctriton", tracer_provider=provider)

    def export(span: Span, parent: Context | None, to_wall: int, trace: Trace | None) -> None:
        times = {name: each + to_wall for name, each in span.timestamps.items()}
        if not times:
            return
        attributes: dict[str, str | int] = {
            "triton.model": span.model,
            "triton.version": span.version,
        }
        own = tracer.start_span(
            f"infer {span.model}", parent, attributes=attributes, start_time=min(times.values())
        )
        if trace and trace.request_id:
            own.set_attribute("triton.request_id", trace.request_id)
        if trace and trace.error:
            own.set_status(otel.StatusCode.ERROR, trace.error)
        inside = otel.set_span_in_context(own)
        for name, (start, end) in _STAGES.items():
            if start in times and end in times:
                tracer.start_span(name, inside, start_time=times[start]).end(times[end])
        for name, when in span.activities:
            own.add_event(name, timestamp=when + to_wall)
        for child in span.children:
            export(child, inside, to_wall, None)
        own.end(max(times.values()))

    return Tracing(
        lambda trace: export(trace.root, None, time.time_ns() - time.monotonic_ns(), trace),
        every=every,
    )
