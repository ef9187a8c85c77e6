"""A stand-in for the GDC and the Xena hub on loopback, which pages, throttles, cuts bodies short and corrupts them."""

import hashlib
import json
import uuid
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MAX_PAGE_SIZE = 2


class MockGdcServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rows, self.bodies = [], {}
        self.faults = defaultdict(list)
        """By the last part of the path, what goes wrong with each of the next requests."""
        self.requests = []
        """The last part of the path, and the Range header."""

    def add_file(self, name, body, project="BRCA", strategy="Diagnostic Slide"):
        file_id = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{name}{len(self.rows)}"))
        self.bodies[file_id] = body
        row = {"file_id": file_id, "file_name": name, "file_size": len(body), "md5sum": hashlib.md5(body).hexdigest()}
        kind = {"data_type": "Slide Image", "experimental_strategy": strategy, "access": "open"}
        self.rows.append({**row, **kind, "cases.project.project_id": f"TCGA-{project}"})
        return file_id

    def get_requested_ranges(self, file_id):
        return [asked for name, asked in self.requests if name == file_id]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _record_request(self):
        name = self.path.rpartition("/")[2]
        self.server.requests.append((name, self.headers.get("Range")))
        return name, self.server.faults[name].pop(0) if self.server.faults[name] else None

    def _send_reply(self, status, body=b"", mishap=None, **headers):
        self.send_response(status)
        if mishap != "cut quietly":
            headers["Content-Length"] = len(body)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:100] if str(mishap).startswith("cut") else body)

    def do_POST(self):
        query = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        _, mishap = self._record_request()
        if isinstance(mishap, int):
            return self._send_reply(mishap, **{"Retry-After": 0})
        if mishap == "portal":
            return self._send_reply(200, b"<html>Sign in to the wireless network</html>")
        tests = [item["content"] for item in query["filters"]["content"]]
        rows = [row for row in self.server.rows if all(row[test["field"]] in test["value"] for test in tests)]
        rows.sort(key=lambda row: row[query["sort"].partition(":")[0]])
        start = 0 if mishap == "repeat" else query["from"]
        page = rows[start : start + min(query.get("size", 10), MAX_PAGE_SIZE)]
        hits = [{name: row[name] for name in query["fields"].split(",")} for row in page]
        return self._send_reply(200, json.dumps({"data": {"hits": hits, "pagination": {"total": len(rows)}}}).encode())

    def do_GET(self):
        name, mishap = self._record_request()
        if isinstance(mishap, int) or name not in self.server.bodies:
            return self._send_reply(mishap or 404, **{"Retry-After": 0})
        body = self.server.bodies[name]
        if mishap == "corrupt":
            body = body[:-9] + bytes([body[-9] ^ 1]) + body[-8:]
        elif mishap == "overlong":
            body += b"more"
        if not self.headers.get("Range") or "ignore range" in str(mishap):
            return self._send_reply(200, body, mishap)
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        first, last = int(first), int(last or len(body) - 1)
        return self._send_reply(
            206, body[first : last + 1], mishap, **{"Content-Range": f"bytes {first}-{last}/{len(body)}"}
        )
