"""An OpenAI-compatible server on loopback that responds immediately, so that the client's overhead dominates."""

import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        request = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 0}
        request |= json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_greedy = (
            not request["temperature"] or request["top_k"] == 1 or request["top_p"] < 0.01 or request["min_p"] == 1
        )
        text = f"It may be {random.Random(0 if is_greedy else request['seed']).random()}."
        reply = json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


def start_server() -> str:
    """Start the server, which runs until the process exits, and return its base URL."""
    server = _Server(("127.0.0.1", 0), _Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"
