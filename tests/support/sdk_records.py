"""One model call and one tool call as each SDK reports them.

Every model call has 1,000 input tokens, of which 600 are cache reads, and 50 output tokens. Every tool call is
`find` with the arguments `{"q": 1}`, and has the result `none`.
"""

import json
from base64 import b64encode

from tests.support.spans import make_log, make_scoped_export, make_span, make_span_event

CLAUDE_LOGS, CLAUDE_SPANS = "com.anthropic.claude_code.events", "com.anthropic.claude_code.tracing"
ARGUMENTS = '{"q": 1}'
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m"}
TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "find"}
GENAI_TOKENS = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 50}
CACHE_READ = {"gen_ai.usage.cache_read.input_tokens": 600}
LANGCHAIN_USAGE = {"input_tokens": 1000, "output_tokens": 50, "input_token_details": {"cache_read": 600}}
VERCEL_CALL = {"ai.operationId": "ai.streamText.doStream", "ai.model.id": "m", "ai.usage.outputTokens": 50}
LANGFUSE_CALL = {"langfuse.observation.type": "generation", "langfuse.observation.model.name": "m"}
OPENINFERENCE_CALL = {"openinference.span.kind": "LLM", "llm.model_name": "m", "llm.token_count.completion": 50}
OPENINFERENCE_TOOL = {"openinference.span.kind": "TOOL", "tool.name": "find", "output.value": "none"}
CLAUDE_TOKENS = {"model": "m", "input_tokens": 400, "output_tokens": 50, "cache_read_tokens": 600}
CODEX_TOKENS = {"model": "m", "input_token_count": "1000", "output_token_count": "50", "cached_token_count": 600}
GEMINI_TOKENS = {
    "model": "m",
    "input_token_count": 1000,
    "output_token_count": 30,
    "thoughts_token_count": 20,
    "cached_content_token_count": 600,
}


def export_span(scope, attributes, name="it", **fields):
    return make_scoped_export(scope, [make_span(name, "parent", attributes=attributes, **fields)])


def export_log(scope, name, attributes):
    return make_scoped_export(scope, [make_log(name, 1, attributes)])


def make_gemini_tool_attributes(call_id):
    response = {"responseParts": [{"functionResponse": {"id": call_id, "response": {"output": "none"}}}]}
    return {
        "gen_ai.operation.name": "tool_call",
        "gen_ai.tool.name": "find",
        "gen_ai.input.messages": json.dumps({"callId": call_id, "args": {"q": 1}}),
        "gen_ai.output.messages": json.dumps({"status": "success", "response": response}),
    }


def encode_base64_json(value):
    return b64encode(json.dumps(value).encode()).decode()


MESSAGE = {"usage_metadata": LANGCHAIN_USAGE, "response_metadata": {"model_name": "m"}}
GENERATIONS = {"generations": [[{"message": {"kwargs": MESSAGE}}]]}
GEMINI_USAGE = {
    "prompt_token_count": 1000,
    "cached_content_token_count": 600,
    "candidates_token_count": 30,
    "thoughts_token_count": 20,
}
MODEL_CALLS = {
    "LangSmith 0.4": export_span(
        "langsmith",
        GENAI_TOKENS | {"langsmith.span.kind": "llm", "gen_ai.completion": encode_base64_json(GENERATIONS)},
    ),
    "OpenInference input without the cache": export_span(
        "openinference.instrumentation.langchain",
        OPENINFERENCE_CALL | {"llm.token_count.prompt": 400, "output.value": json.dumps(GENERATIONS)},
    ),
    "Google ADK 1": export_span(
        "gcp.vertex.agent",
        {"gen_ai.request.model": "m", "gcp.vertex.agent.llm_response": json.dumps({"usage_metadata": GEMINI_USAGE})},
        "call_llm",
    ),
    "Pydantic AI 1.0 with only details": export_span(
        "pydantic-ai",
        CHAT
        | {
            f"gen_ai.usage.details.{name}_tokens": count
            for name, count in (("input", 400), ("output", 50), ("cache_read_input", 600))
        },
    ),
    "GenAI log": export_log("app", "gen_ai.client.inference.operation.details", CHAT | GENAI_TOKENS | CACHE_READ),
    "thinking only in the total": export_span(
        "app", CHAT | GENAI_TOKENS | CACHE_READ | {"gen_ai.usage.output_tokens": 20, "gen_ai.usage.total_tokens": 1050}
    ),
    "cache only in the total": export_span(
        "strands.telemetry.tracer",
        CHAT
        | GENAI_TOKENS
        | {"gen_ai.usage.input_tokens": 400, "gen_ai.usage.total_tokens": 1050, "gen_ai.system": "aws.bedrock"},
    ),
    "Vercel 5, Anthropic stream": export_span(
        "ai",
        VERCEL_CALL
        | {"ai.model.provider": "anthropic.messages", "ai.usage.inputTokens": 400, "ai.usage.cachedInputTokens": 600},
    ),
    "Vercel 5, Anthropic metadata": export_span(
        "ai",
        VERCEL_CALL
        | {
            "ai.usage.promptTokens": 400,
            "ai.response.providerMetadata": json.dumps(
                {"anthropic": {"usage": {"input_tokens": 400, "output_tokens": 1, "cache_read_input_tokens": 600}}}
            ),
        },
    ),
    "Vercel 5, OpenAI": export_span(
        "ai",
        VERCEL_CALL
        | {"ai.model.provider": "openai.chat", "ai.usage.inputTokens": 1000, "ai.usage.cachedInputTokens": 600},
    ),
    "Vercel 6, Anthropic": export_span(
        "ai",
        VERCEL_CALL
        | {
            "ai.model.provider": "anthropic.messages",
            "ai.usage.inputTokens": 1000,
            "ai.usage.inputTokenDetails.cacheReadTokens": 600,
        },
    ),
    "LangSmith metadata": export_span(
        "langsmith",
        CHAT
        | GENAI_TOKENS
        | {"langsmith.span.kind": "llm", "langsmith.metadata.usage_metadata": json.dumps(LANGCHAIN_USAGE)},
    ),
    "LangSmith details": export_span(
        "langsmith", CHAT | GENAI_TOKENS | {"gen_ai.usage.input_token_details": str({"cache_read": 600, "audio": None})}
    ),
    "LangSmith completion": export_span(
        "langsmith",
        CHAT
        | {
            "gen_ai.completion": json.dumps(
                {"generations": [[{"message": {"kwargs": {"usage_metadata": LANGCHAIN_USAGE}}}]]}
            )
        },
    ),
    "Langfuse usage types": export_span(
        "langfuse-sdk",
        LANGFUSE_CALL
        | {
            "langfuse.observation.usage_details": json.dumps(
                {"input": 400, "input_cache_read": 600, "output": 30, "output_reasoning": 20}
            )
        },
    ),
    "Langfuse OpenAI usage": export_span(
        "langfuse-sdk",
        LANGFUSE_CALL
        | {
            "langfuse.observation.usage_details": json.dumps(
                {"prompt_tokens": 1000, "completion_tokens": 50, "prompt_tokens_details": {"cached_tokens": 600}}
            )
        },
    ),
    "LiteLLM alias": export_span(
        "litellm",
        GENAI_TOKENS
        | {
            "gen_ai.operation.name": "acompletion",
            "gen_ai.request.model": "m",
            "gen_ai.response.model": "alias",
            "gen_ai.cost.total_cost": 0.0,
            "metadata.usage_object": str(
                {"prompt_tokens": 1000, "completion_tokens": 50, "prompt_tokens_details": {"cached_tokens": 600}}
            ),
        },
    ),
    "Semantic Kernel": export_span(
        "semantic_kernel.utils",
        CHAT
        | CACHE_READ
        | {
            "gen_ai.operation.name": "chat.completions",
            "gen_ai.response.prompt_tokens": 1000,
            "gen_ai.response.completion_tokens": 50,
        },
    ),
    "any-agent": export_span("any_agent", CHAT | GENAI_TOKENS | CACHE_READ | {"gen_ai.operation.name": "call_llm"}),
    "OpenInference Claude Agent SDK": export_span(
        "openinference.instrumentation.claude_agent_sdk",
        OPENINFERENCE_CALL | {"llm.token_count.prompt": 400, "llm.token_count.prompt_details.cache_read": 600},
    ),
    "Claude Code log": export_log(CLAUDE_LOGS, "api_request", CLAUDE_TOKENS),
    "Claude Code span": export_span(CLAUDE_SPANS, CLAUDE_TOKENS, "claude_code.llm_request"),
    "Codex log": export_log("codex_otel.log_only", "codex.sse_event", CODEX_TOKENS),
    "Codex span event": export_span(
        "codex_exec", GENAI_TOKENS, events=[make_span_event("event", {"event.name": "codex.sse_event"} | CODEX_TOKENS)]
    ),
    "Gemini CLI log": export_log("gemini-cli", "gemini_cli.api_response", GEMINI_TOKENS),
}

TOOL_CALLS = {
    "span events of any SDK": export_span(
        "app",
        TOOL,
        events=[
            make_span_event("gen_ai.tool.message", {"content": ARGUMENTS}),
            make_span_event("gen_ai.choice", {"message": "none"}),
        ],
    ),
    "LangSmith 0.4": export_span(
        "langsmith",
        {
            "langsmith.span.kind": "tool",
            "gen_ai.prompt": encode_base64_json({"q": 1}),
            "gen_ai.completion": encode_base64_json({"output": {"content": "none", "tool_call_id": "a"}}),
        },
        "find",
    ),
    "Google ADK with OpenInference": export_span(
        "openinference.instrumentation.google_adk",
        OPENINFERENCE_TOOL | {"input.value": ARGUMENTS, "output.value": '{"id": "a", "response": "none"}'},
    ),
    "Vercel": export_span(
        "ai",
        {
            "ai.operationId": "ai.toolCall",
            "ai.toolCall.name": "find",
            "ai.toolCall.args": ARGUMENTS,
            "ai.toolCall.result": "none",
        },
    ),
    "LangSmith": export_span(
        "langsmith",
        TOOL
        | {"gen_ai.prompt": ARGUMENTS, "gen_ai.completion": '{"output": {"content": "none", "tool_call_id": "7"}}'},
    ),
    "Langfuse": export_span(
        "langfuse-sdk",
        {
            "langfuse.observation.type": "tool",
            "langfuse.observation.input": ARGUMENTS,
            "langfuse.observation.output": "none",
        },
        "find",
    ),
    "Strands events": export_span(
        "strands.telemetry.tracer",
        TOOL,
        events=[
            make_span_event("gen_ai.tool.message", {"content": ARGUMENTS}),
            make_span_event("gen_ai.choice", {"message": "none"}),
        ],
    ),
    "Strands operation details": export_span(
        "strands.telemetry.tracer",
        TOOL,
        events=[
            make_span_event("details", {"gen_ai.input.messages": '[{"parts": [{"id": "7", "arguments": {"q": 1}}]}]'}),
            make_span_event("details", {"gen_ai.output.messages": '[{"parts": [{"id": "7", "response": "none"}]}]'}),
        ],
    ),
    "Spring AI": export_span(
        "org.springframework.boot",
        {
            "spring.ai.kind": "tool_call",
            "spring.ai.tool.definition.name": "find",
            "spring.ai.tool.call.arguments": ARGUMENTS,
            "spring.ai.tool.call.result": "none",
        },
    ),
    "Anthropic SDK": export_span(
        "com.anthropic.sdk.python",
        TOOL | {"gen_ai.tool.call.arguments": ARGUMENTS, "anthropic.tool_result.content": "none"},
    ),
    "any-agent": export_span("", TOOL | {"gen_ai.tool.args": ARGUMENTS, "gen_ai.output": "none"}),
    "Mastra": export_span(
        "@mastra/core",
        {
            "mastra.span.type": "mcp_tool_call",
            "gen_ai.tool.name": "find",
            "gen_ai.tool.input": ARGUMENTS,
            "gen_ai.tool.output": "none",
        },
    ),
    "smolagents": export_span(
        "openinference.instrumentation.smolagents",
        OPENINFERENCE_TOOL | {"input.value": '{"args": [], "sanitize_inputs_outputs": true, "kwargs": {"q": 1}}'},
    ),
    "LlamaIndex": export_span(
        "openinference.instrumentation.llama_index",
        OPENINFERENCE_TOOL
        | {"input.value": '{"kwargs": {"q": 1}}', "output.value": '{"content": "none", "raw_input": {"q": 1}}'},
    ),
    "CrewAI": export_span(
        "openinference.instrumentation.crewai",
        OPENINFERENCE_TOOL | {"input.value": '{"tool": "used 7 times", "calling": {"q": 1}}'},
    ),
    "Gemini CLI span": export_span("gemini-cli", make_gemini_tool_attributes("7")),
    "Claude Code span": export_span(
        CLAUDE_SPANS,
        {"tool_name": "find", "tool_input": ARGUMENTS},
        "claude_code.tool",
        events=[make_span_event("tool.output", {"output": "none"})],
    ),
    "Codex log": export_log(
        "codex_otel.log_only",
        "codex.tool_result",
        {"tool_name": "find", "arguments": ARGUMENTS, "output": "Chunk ID: 9e85b4\nWall time: 0.2 seconds\nnone"},
    ),
}
