"""A stub of a worker's check and event endpoints, with a scripted response."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HALTED = {"allow": False, "nudges": [], "reason": "halted by on-call: why", "command": {"command": "halt"}}
DRAINED = {"allow": False, "nudges": [], "reason": "drained by on-call: why", "command": {"command": "drain"}}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        worker, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        worker.last_request = self
        if self.path.endswith("/v1/check"):
            reply = worker.check_response
            worker.checks.append(body)
        else:
            reply = {"accepted": len(body), "rejected": []}
            worker.events += body if worker.status == 200 else []
        self.send_response(worker.status)
        self.send_header("Age", str(worker.age_s))
        self.send_header("Transfer-Encoding", "chunked")  # as a reverse proxy may respond
        self.end_headers()
        content = json.dumps(reply).encode()
        self.wfile.write(b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (content[:5], content[5:], b"")))

    def log_message(self, *_):
        pass


@contextmanager
def run_stub_worker():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as worker:
        worker.url = f"http://127.0.0.1:{worker.server_port}"
        worker.check_response, worker.status, worker.age_s = {"allow": True, "nudges": []}, 200, 0
        worker.checks, worker.events = [], []
        threading.Thread(target=worker.serve_forever, args=(0.01,), daemon=True).start()
        yield worker
        worker.shutdown()
