"""A model on loopback that repeats one shell command. It speaks Anthropic's API and both of OpenAI's."""

import json
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FINAL_TEXT = "Finished."
_LATENCY_S = 0.1


class ScriptedModel(ThreadingHTTPServer):
    """Requests `command` until a request contains `stop_text`, or until it has answered `max_calls` requests."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset_script()

    def reset_script(self):
        self.command, self.stop_text, self.max_calls, self.input_tokens = "true", None, 60, 100
        self.requests = []

    def select_command(self, body):
        """Return the command to request, or None to finish."""
        self.requests.append(body)
        if len(self.requests) > self.max_calls or (self.stop_text and self.stop_text in body):
            return None
        return self.command.format(call_index=len(self.requests))


@contextmanager
def run_scripted_model():
    with ScriptedModel() as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        yield model
        model.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if not (build_reply := _REPLY_BUILDERS.get(self.path.partition("?")[0])):
            return self.send_error(404)
        request = json.loads(text)
        command = self.server.select_command(text) if request.get("tools") else None
        time.sleep(_LATENCY_S)
        reply = build_reply(request, command, self.server.input_tokens, uuid.uuid4().hex)
        if is_stream := isinstance(reply, list):
            body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in reply)
        else:
            body = json.dumps(reply)
        with suppress(ConnectionError):  # the agent was killed
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream" if is_stream else "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())
        return None

    def log_message(self, *_):
        pass


def _build_message_stream(request, command, input_tokens, reply_id):
    if command:
        block = {"type": "tool_use", "id": f"toolu_{reply_id}", "name": "Bash", "input": {}}
        arguments = {"command": command, "description": f"Attempt {reply_id[:4]}"}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": FINAL_TEXT}
    message = {"id": f"msg_{reply_id}", "type": "message", "role": "assistant", "model": request["model"]}
    usage = {"input_tokens": input_tokens, "output_tokens": 10}
    return [
        {"type": "message_start", "message": message | {"content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use" if command else "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def _build_response_stream(request, command, input_tokens, reply_id):
    if command:
        arguments = json.dumps({"cmd": command, "login": False})
        item = {"type": "function_call", "call_id": f"call_{reply_id}", "name": "exec_command", "arguments": arguments}
    else:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": FINAL_TEXT}]}
    usage = {"input_tokens": input_tokens, "output_tokens": 10, "total_tokens": input_tokens + 10}
    return [
        {"type": "response.created", "response": {"id": f"resp_{reply_id}"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"resp_{reply_id}", "usage": usage}},
    ]


def _build_chat_completion(request, command, input_tokens, reply_id):
    message = {"role": "assistant", "content": None if command else FINAL_TEXT}
    if command:
        function = {"name": "shell", "arguments": json.dumps({"command": command})}
        message["tool_calls"] = [{"id": f"call_{reply_id}", "type": "function", "function": function}]
    return {
        "id": f"chatcmpl-{reply_id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if command else "stop"}],
        "usage": {"prompt_tokens": input_tokens, "completion_tokens": 10, "total_tokens": input_tokens + 10},
    }


_REPLY_BUILDERS = {
    "/v1/messages": _build_message_stream,
    "/v1/responses": _build_response_stream,
    "/v1/chat/completions": _build_chat_completion,
}


def build_isolated_environment(home, model, path):
    """No variable is inherited. Any request to another host goes to `model` as a proxy, which refuses it."""
    proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), model.url) | {"NO_PROXY": "127.0.0.1"}
    return {"HOME": str(home), "TMPDIR": str(home), "PATH": path, "LANG": "C.UTF-8", "DO_NOT_TRACK": "1", **proxies}
