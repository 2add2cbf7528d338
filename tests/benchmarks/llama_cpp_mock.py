"""Stands for llama.cpp's programs. Each is a link to this file, which goes by the name that it was called by."""

import json
import shutil
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

PROGRAMS = ("convert_hf_to_gguf.py", "bin/llama-server", "bin/llama-quantize", "bin/llama-perplexity")
FASTEST = "ngram-simple"
PERPLEXITY = 12.5


def install(folder, gguf):
    """Its converter writes `gguf`, whatever the model."""
    (folder / "bin").mkdir(parents=True)
    shutil.copy(gguf, folder / "converted")
    program = folder / "mock"
    program.write_text(f"#!{sys.executable} -S\n{Path(__file__).read_text()}")
    program.chmod(0o755)
    for name in PROGRAMS:
        (folder / name).symlink_to(program)
    return folder


def questions(folder):
    """Each server's setting and prompt, for every chat that was asked."""
    return [tuple(json.loads(line)) for line in (folder / "asked").read_text().splitlines()]


def after(flag):
    return sys.argv[sys.argv.index(flag) + 1]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.begin("application/json")
        self.wfile.write(b'{"data": [{"id": "model"}]}')

    def do_POST(self):
        body, setting = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), after("--spec-type")
        if "messages" in body:
            with open(Path(__file__).resolve().with_name("asked"), "a") as asked:
                print(json.dumps([setting, body["messages"][-1]["content"]]), file=asked)
        self.begin("text/event-stream")
        self.send({"choices": [{"text": "A"}]})
        if "messages" in body:
            time.sleep(0.02)
        tokens = 30 if setting == FASTEST else 1  # One token has no speed, however the times fall.
        self.send({"choices": [{"text": "B"}], "usage": {"completion_tokens": tokens, "prompt_tokens": 7}})

    def begin(self, kind):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def send(self, event):
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


def main():
    match Path(sys.argv[0]).name:
        case "convert_hf_to_gguf.py":
            shutil.copy(Path(__file__).resolve().with_name("converted"), after("--outfile"))
        case "llama-quantize":
            shutil.copy(sys.argv[1], sys.argv[2])
        case "llama-perplexity":
            print(f"Final estimate: PPL = {PERPLEXITY:.4f} +/- 1.0", file=sys.stderr)
        case _ if "--version" in sys.argv:
            print("version: 1 (mock)", file=sys.stderr)
        case _:
            HTTPServer((after("--host"), int(after("--port"))), Handler).serve_forever()


if __name__ == "__main__":
    main()
