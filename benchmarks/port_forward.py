"""What `port-forward` adds to a request, and how much it carries, beside a direct connection."""

import http.client
import statistics
import time

import common
from forwards import Forward
from harness import free_port

SERVER = """
    import sys
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Length", self.path[1:])
            self.end_headers()
            self.wfile.write(bytes(int(self.path[1:])))

        def log_message(self, *args):
            pass

    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
NEW, OPEN = "Request on a new connection", "Request on an open connection"


def request_s(connection, sent=0, received=1000):
    began_s = time.perf_counter()
    connection.request("POST", f"/{received}", bytes(sent))
    assert len(connection.getresponse().read()) == received
    return time.perf_counter() - began_s


def measure(report, way, port, args):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    for name in (NEW, OPEN):
        times_s = []
        for _ in range(args.requests):
            if name == NEW:
                connection.close()
            times_s.append(request_s(connection))
        report.add(name, way, 1000 * statistics.median(times_s), unit="ms")
    size = args.megabytes * 10**6
    report.add("Download", way, args.megabytes / request_s(connection, received=size), unit="MB/s")
    report.add("Upload", way, args.megabytes / request_s(connection, sent=size), unit="MB/s")
    connection.close()


def main():
    parser = common.options(__doc__, rounds=3, sandbox=True)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--no-hadoop", action="store_true", help="use the local backend")
    args = common.parse(parser, requests=10, megabytes=5, no_hadoop=True)
    report, port = common.Report("port_forward", args), free_port()
    with common.either_cluster(args) as cluster:
        job = cluster.submit(f"python3 server.py {port}", {"server.py": SERVER})
        with Forward(cluster, job, port) as forward:
            for _ in range(args.rounds):
                measure(report, "forwarded", forward.port, args)
                measure(report, "direct", port, args)
        cluster.cancel_all()
    added_ms = report.median(NEW, "forwarded") - report.median(NEW, "direct")
    report.target("Added to a request, ms", added_ms, at_most=20)
    slowest = min(report.median(name, "forwarded") for name in ("Download", "Upload"))
    report.target("Time to carry 20 MB, s", 20 / slowest, at_most=1)
    report.finish(NEW, "Download")


if __name__ == "__main__":
    main()
