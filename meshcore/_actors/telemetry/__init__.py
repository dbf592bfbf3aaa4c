"""Statistics, and OpenTelemetry's traces and metrics.

The modules whose names begin with `otel` import OpenTelemetry, so they are imported only once the
program has imported that itself.
"""
