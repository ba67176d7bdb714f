"""An OTLP receiver on loopback, over gRPC and HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metrics_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as traces_grpc

REQUEST_TYPES = {
    "/v1/traces": traces.ExportTraceServiceRequest,
    "/v1/metrics": metrics.ExportMetricsServiceRequest,
}


def get_attributes(owner):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in owner.attributes}


class Receiver:
    def __init__(self):
        self.requests = requests = []

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                requests.append(REQUEST_TYPES[self.path].FromString(body))
                self.send_response(200)
                self.end_headers()

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        traces_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        metrics_grpc.add_MetricsServiceServicer_to_server(self, self._grpc)
        self.endpoints = {
            "http/protobuf": f"http://127.0.0.1:{self._http.server_port}",
            "grpc": f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}",
        }
        self._grpc.start()

    def Export(self, request, context):
        self.requests.append(request)
        # Both replies are empty messages.
        return traces.ExportTraceServiceResponse()

    def close(self):
        self._grpc.stop(0).wait()
        self._http.shutdown()
        self._http.server_close()

    def get_environment(self, protocol):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.endpoints[protocol],
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }

    def get_spans(self, name=None):
        return [
            span
            for request in self.requests
            for resource in getattr(request, "resource_spans", ())
            for scope in resource.scope_spans
            for span in scope.spans
            if name is None or span.name.endswith(name)
        ]

    def count_attempts(self, ending):
        """Return the histogram's count for `ending`, from the latest report of each process."""
        latest = {
            (str(resource.resource), str(sorted(get_attributes(point).items()))): point.count
            for request in self.requests
            for resource in getattr(request, "resource_metrics", ())
            for scope in resource.scope_metrics
            for metric in scope.metrics
            if metric.name == "django_ray.attempt.duration"
            for point in metric.histogram.data_points
            if get_attributes(point)["django_ray.ending"] == ending
        }
        return sum(latest.values())
