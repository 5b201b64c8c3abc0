"""The four Hub routes that an upload needs, served on loopback."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


@contextmanager
def mock_hub(directory):
    """Yield the environment variables that point the Hub client at it. Files land in `directory/OWNER/NAME/`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            response = json.dumps(self.build_response(self.path.split("?")[0], body)).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(response)))
            self.end_headers()
            self.wfile.write(response)

        def build_response(self, route, body):
            if route == "/api/repos/create":
                repo = json.loads(body)
                return {"url": f"{address}/{repo['organization']}/{repo['name']}"}
            if route == "/api/validate-yaml":
                return {"errors": [], "warnings": []}
            repo, action = "/".join(route.split("/")[3:5]), route.split("/")[5]
            if action == "preupload":
                files = json.loads(body)["files"]
                return {
                    "files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]
                }
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    path = Path(directory, repo, line["value"]["path"])
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(base64.b64decode(line["value"]["content"]))
            return {"commitUrl": f"{address}/{repo}/commit/{'0' * 40}", "commitOid": "0" * 40}

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {"HF_ENDPOINT": address, "HF_TOKEN": "dummy", "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        finally:
            server.shutdown()
