"""With the real SDK. A provider is set once for a process, so each test is a program."""

import json
import textwrap

import pytest

from tests.support import run_program

TRACED = """
    import json, os, sys, meshcore
    from opentelemetry import baggage, context, trace
    from opentelemetry.sdk.trace import TracerProvider, sampling
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    def set_up(sampler=None):
        trace.set_tracer_provider(provider := TracerProvider(sampler))
        provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
        return exporter

    def show(exporter):
        print(json.dumps([json.loads(span.to_json()) for span in exporter.get_finished_spans()]))
"""


def run_traced(tmp_path, source, *args):
    out, err = run_program(tmp_path, textwrap.dedent(TRACED) + textwrap.dedent(source), *args)
    assert "Traceback" not in err, err
    return json.loads(out.splitlines()[-1])


def outline(spans, parent=None):
    """Every span has its parent among them, or it would be left out."""
    children = [span for span in spans if span["parent_id"] == parent]
    return [
        (
            f"{span['kind'].partition('.')[2]} {span['name']}",
            outline(spans, span["context"]["span_id"]),
        )
        for span in sorted(children, key=lambda span: span["start_time"])
    ]


def named(spans, name, kind):
    (span,) = (it for it in spans if (it["name"], it["kind"]) == (name, f"SpanKind.{kind}"))
    return span


def test_one_trace_runs_from_a_request_through_a_pool_to_a_nested_call_and_shows_a_retry(tmp_path):
    spans = run_traced(
        tmp_path,
        """
        import contextlib, fastapi, fastapi.testclient

        exporter, tracer = set_up(), trace.get_tracer("app")

        class Store(meshcore.Actor):
            @meshcore.endpoint
            async def look_up(self):
                return baggage.get_baggage("user")

        class Model(meshcore.Actor):
            def __init__(self, store):
                self.store = store

            @meshcore.endpoint
            def predict(self, mark):
                if not os.path.exists(mark):
                    open(mark, "w").close()
                    os._exit(1)
                with tracer.start_as_current_span("features"):
                    return self.store.blocking.call_one(Store.look_up)

        @contextlib.asynccontextmanager
        async def lifespan(app):
            async with meshcore.open_procs(1) as procs, meshcore.open_pool(2) as pool:
                yield {"models": await pool.spawn(Model, await procs.spawn(Store))}

        app = fastapi.FastAPI(lifespan=lifespan)

        @app.get("/predict")
        async def predict(request: fastapi.Request):
            token = context.attach(baggage.set_baggage("user", "ada, é"))
            with tracer.start_as_current_span("request"):
                models = request.state.models.options(retries=1)
                answer = await models.call_one("predict", sys.argv[1])
            context.detach(token)
            return answer

        with fastapi.testclient.TestClient(app) as client:
            assert client.get("/predict").json() == "ada, é"
        show(exporter)
        """,
        tmp_path / "mark",
    )
    request = named(spans, "request", "INTERNAL")
    nested = [("CLIENT Store/look_up", [("SERVER Store/look_up", [])])]
    assert outline(spans, request["context"]["span_id"]) == [
        ("CLIENT Model/predict", [("SERVER Model/predict", [("INTERNAL features", nested)])])
    ]
    call, deepest = named(spans, "Model/predict", "CLIENT"), named(spans, "Store/look_up", "SERVER")
    assert deepest["context"]["trace_id"] == request["context"]["trace_id"]
    assert (call["attributes"]["rpc.system.name"], call["attributes"]["rpc.method"]) == (
        "meshcore",
        "Model/predict",
    )
    (retry,) = call["events"]
    assert retry["name"] == "retry" and "code 1" in retry["attributes"]["meshcore.reason"]
    assert call["status"]["status_code"] == "UNSET"


def test_workers_that_never_import_it_are_traced_from_blocking_code_errors_and_all(tmp_path):
    spans = run_traced(
        tmp_path,
        """
        class Plain(meshcore.Actor):
            @meshcore.endpoint
            async def outer(self):
                await meshcore.current_actor().mesh[1].cast("note")
                return "opentelemetry" in sys.modules

            @meshcore.endpoint
            async def note(self):
                pass

            @meshcore.endpoint
            def fail(self):
                raise KeyError("k")

            @meshcore.endpoint
            def count(self):
                yield 1

        exporter, tracer = set_up(), trace.get_tracer("app")
        with tracer.start_as_current_span("opening"):
            block = meshcore.open_procs(2, launcher=meshcore.launch.Local(2))
            mesh = block.__enter__().spawn(Plain)
        with tracer.start_as_current_span("step"):
            assert mesh[0].start_one("outer").result() is False
            mesh.try_call("fail")
            with mesh[0].stream_one("count") as items:
                list(items)
        block.__exit__(None, None, None)
        show(exporter)
        """,
    )
    cast = [("CLIENT Plain/note", [("SERVER Plain/note", [])])]
    calls = [
        ("CLIENT Plain/outer", [("SERVER Plain/outer", cast)]),
        ("CLIENT Plain/fail", [("SERVER Plain/fail", [])] * 2),
        ("CLIENT Plain/count", [("SERVER Plain/count", [])]),
    ]
    assert outline(spans) == [("INTERNAL opening", []), ("INTERNAL step", calls)]
    for span in (it for it in spans if it["name"] == "Plain/fail"):
        assert (span["status"]["status_code"], span["attributes"]["error.type"]) == (
            "ERROR",
            "KeyError",
        )
        assert "in fail" in span["events"][0]["attributes"]["exception.stacktrace"]


@pytest.mark.slow
def test_a_trace_that_is_not_sampled_makes_no_span_and_its_baggage_travels(tmp_path):
    source = """
        class Reader(meshcore.Actor):
            @meshcore.endpoint
            async def read(self):
                return dict(baggage.get_all())

        exporter = set_up(sampling.ParentBased(sampling.ALWAYS_OFF))
        with meshcore.open_procs(1) as procs:
            reader = procs.spawn(Reader)
            small = baggage.set_baggage("n", 5)
            token = context.attach(baggage.set_baggage("big", "x" * 10**7, small))
            assert reader.call_one("read") == {"n": "5"}
            context.detach(token)
            assert reader.call_one("read") == {}
        show(exporter)
    """
    assert run_traced(tmp_path, source) == []


def test_it_is_never_imported_first(tmp_path):
    source = """
        import sys, meshcore

        class Looker(meshcore.Actor):
            @meshcore.endpoint
            def look(self):
                return "opentelemetry" in sys.modules

        with meshcore.open_procs(1) as procs:
            print(procs.spawn(Looker).call_one("look"))
            print(procs.statistics().calls["Looker/look"].count)
        print("opentelemetry" in sys.modules)
    """
    assert run_program(tmp_path, source)[0].split() == ["False", "1", "False"]


def test_prometheus_reads_the_same_numbers_as_statistics_with_no_label_for_a_rank(tmp_path):
    source = """
        import json, os, urllib.request, numpy, meshcore, prometheus_client
        from opentelemetry import metrics
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
        from opentelemetry.sdk.metrics import MeterProvider
        from prometheus_client.parser import text_string_to_metric_families

        class Job(meshcore.Actor):
            @meshcore.endpoint
            async def step(self, array):
                assert array is not None

            @meshcore.endpoint
            async def die(self):
                os._exit(1)

        metrics.set_meter_provider(MeterProvider([PrometheusMetricReader()]))
        server, _ = prometheus_client.start_http_server(0, "127.0.0.1")
        options = {"on_failure": meshcore.Restart(), "on_undeliverable": id}
        for size in (1, 3):
            with meshcore.open_procs(size, **options) as procs:
                jobs = procs.spawn(Job)
                jobs[0].cast("die")
                jobs.flush()
                jobs.call("step", numpy.ones(1 << 20))
                jobs.try_call("step", None)
        assert procs.statistics().handlers["Job/step"].count == 6
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = opener.open(f"http://127.0.0.1:{server.server_port}/metrics").read().decode()
        families = text_string_to_metric_families(text)
        print(json.dumps([sample[:3] for family in families for sample in family.samples]))
    """
    samples = json.loads(run_program(tmp_path, source)[0])

    def value(name, **wanted):
        (found,) = (
            n for it, labels, n in samples if it == name and labels.items() >= wanted.items()
        )
        return found

    client, server = (
        {"rpc_method": "Job/step", "meshcore_side": it} for it in ("client", "server")
    )
    assert [value("meshcore_calls_total", **side) for side in (client, server)] == [4, 8]
    assert [value("meshcore_errors_total", **side) for side in (client, server)] == [2, 4]
    assert value("meshcore_calls_within_total", le="+Inf", **server) == 8
    assert (
        0
        < value("meshcore_time_seconds_total", **server)
        < value("meshcore_time_seconds_total", **client) * 3
    )
    assert value("rpc_client_call_duration_seconds_count", error_type="AssertionError") == 2
    assert value("meshcore_restarts_total") == value("meshcore_casts_returned_total") == 2
    assert value("meshcore_transferred_bytes_total", meshcore_path="shm") == 4 * (8 << 20)
    assert value("meshcore_queue_depth") == 0
    ours = (labels for name, labels, _ in samples if name.startswith(("meshcore", "rpc")))
    names = {name for labels in ours for name in labels if not name.startswith("otel_scope")}
    assert names == {
        "rpc_method",
        "rpc_system_name",
        "meshcore_side",
        "meshcore_path",
        "le",
        "error_type",
    }


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_scripts_decorated_task_joins_its_submitters_trace_with_all_that_it_set(tmp_path, when):
    source = """
        exporter = sys.argv[1] == "before" and set_up()
        tracer = trace.get_tracer("app", "1.2")
        exporter = exporter or set_up()

        @tracer.start_as_current_span("work", attributes={"a": 1})
        def work():
            trace.get_current_span().set_status(trace.StatusCode.OK)

        with meshcore.Executor(1) as executor, tracer.start_as_current_span("outer"):
            executor.submit(work).result()
        (done,) = (it for it in exporter.get_finished_spans() if it.name == "work")
        assert done.instrumentation_scope.version == "1.2"
        show(exporter)
    """
    spans = run_traced(tmp_path, source, when)
    inner = [("SERVER Worker/run", [("INTERNAL work", [])])]
    assert outline(spans) == [("INTERNAL outer", [("CLIENT Worker/run", inner)])]
    work = named(spans, "work", "INTERNAL")
    assert (work["attributes"], work["status"]["status_code"]) == ({"a": 1}, "OK")


@pytest.mark.slow
def test_a_cancellation_shows_at_both_ends(tmp_path):
    source = """
        import trio

        class Sleeper(meshcore.Actor):
            @meshcore.endpoint
            async def sleep(self, started):
                await started.send(None)
                await trio.sleep_forever()

        async def main():
            async with meshcore.open_procs(1) as procs, meshcore.open_port(1) as (send, receive):
                reply = await (await procs.spawn(Sleeper)).start_one("sleep", send)
                await receive.receive()
                reply.cancel()

        exporter = set_up()
        trio.run(main)
        show(exporter)
    """
    assert [it["attributes"]["meshcore.cancelled"] for it in run_traced(tmp_path, source)] == [
        True
    ] * 2
