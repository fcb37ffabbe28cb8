// A worker's HTTP API: checks, and a bounded send buffer that retries.

import { Offline, Unauthorized } from "./errors.ts";
import type { CheckRequest, CheckResponse, Event } from "./schema.ts";

const CHECK_TIMEOUT_MS = 2000;
const SEND_TIMEOUT_MS = 5000;
const MIN_BACKOFF_MS = 250;
const MAX_BACKOFF_MS = 5000;
const MAX_BATCH_LENGTH = 1 << 20;
const MAX_BUFFER_LENGTH = 32 << 20;

class HttpError extends Error {
  readonly status: number;

  constructor(status: number, body: string) {
    super(`HTTP ${status}: ${JSON.stringify(body.slice(0, 200))}`);
    this.status = status;
  }
}

export class Connection {
  droppedCount = 0;
  readonly #url: string;
  readonly #headers: Headers;
  readonly #maxOfflineS: number;
  readonly #lines: string[] = [];
  readonly #warnings = new Set<string>();
  #bufferLength = 0;
  #sending: Promise<boolean> | undefined;
  #retryTimer: NodeJS.Timeout | undefined;
  #backoffMs = MIN_BACKOFF_MS;
  #nextCheckTime = 0;
  #confirmedTime = 0;

  constructor(url: string, token: string | undefined, maxOfflineS: number) {
    const parsed = URL.parse(url.includes("://") ? url : `http://${url}`);
    if (!parsed || !/^https?:$/.test(parsed.protocol) || parsed.username || parsed.password) {
      throw new TypeError(
        "url must be a worker's HTTP or HTTPS URL without credentials, such as http://127.0.0.1:4318",
      );
    }
    if (token && /[^\x20-\x7e]/.test(token)) throw new TypeError("token must be printable ASCII");
    this.#url = parsed.origin + parsed.pathname.replace(/\/+$/, "");
    this.#headers = new Headers({ "Content-Type": "application/json" });
    if (token) this.#headers.set("Authorization", `Bearer ${token}`);
    this.#maxOfflineS = maxOfflineS;
  }

  /** Without an answer the task is allowed, unless `maxOfflineS` has passed. */
  async checkTask(request: CheckRequest): Promise<CheckResponse> {
    let response: CheckResponse = { allow: true, nudges: [] };
    const startTime = Date.now();
    // After a timeout, checks are skipped for a while so that a frozen worker does not delay every step.
    if (startTime >= this.#nextCheckTime || this.#maxOfflineS < Infinity) {
      try {
        const reply = await this.#postJson("/v1/check", JSON.stringify(request), CHECK_TIMEOUT_MS);
        const body = (await reply.json()) as CheckResponse;
        if (typeof body.allow !== "boolean") throw new TypeError("the reply is not a check response");
        response = body;
        this.#confirmedTime = Math.max(this.#confirmedTime, startTime - 1000 * Number(reply.headers.get("Age")));
        this.#warnings.delete("check");
      } catch (error) {
        const status = error instanceof HttpError ? error.status : 0;
        if (request.starting && (status === 401 || status === 403)) {
          throw new Unauthorized(`${this.#url} rejected the token; set HALTWIRE_AGENT_TOKEN or the token option`);
        }
        if (request.starting && status === 400) throw new TypeError(`the task is invalid: ${describeError(error)}`);
        if ((error as Error).name === "TimeoutError") this.#nextCheckTime = Date.now() + MAX_BACKOFF_MS;
        this.#warnOnce("check", `cannot check for halts at ${this.#url}: ${describeError(error)}`);
      }
    }
    if (response.allow && startTime - this.#confirmedTime > 1000 * this.#maxOfflineS) {
      throw new Offline(`the commands at ${this.#url} were not confirmed within maxOfflineS of ${this.#maxOfflineS}`);
    }
    return response;
  }

  sendEvent(event: Event): void {
    const line = JSON.stringify(event);
    if (this.#bufferLength + line.length > MAX_BUFFER_LENGTH) {
      this.droppedCount++;
      this.#warnOnce("buffer", "the send buffer is full, so events are dropped");
      return;
    }
    this.#lines.push(line);
    this.#bufferLength += line.length;
    if (!this.#retryTimer) void this.flush();
  }

  /** Send the buffer now. Resolves to false at the first failure, after which it is retried in the background. */
  flush(): Promise<boolean> {
    return (this.#sending ??= this.#sendBuffer());
  }

  get isRetrying(): boolean {
    return this.#retryTimer !== undefined;
  }

  async #sendBuffer(): Promise<boolean> {
    await undefined; // lets `flush` store this promise, and the current tick add events to the batch
    try {
      while (this.#lines.length) await this.#sendBatch();
      clearTimeout(this.#retryTimer);
      this.#retryTimer = undefined;
      this.#backoffMs = MIN_BACKOFF_MS;
      this.#warnings.delete("send");
      return true;
    } catch (error) {
      this.#warnOnce("send", `cannot send events to ${this.#url}, and will retry: ${describeError(error)}`);
      clearTimeout(this.#retryTimer);
      this.#retryTimer = setTimeout(() => void this.flush(), this.#backoffMs * (0.5 + Math.random() / 2)).unref();
      this.#backoffMs = Math.min(2 * this.#backoffMs, MAX_BACKOFF_MS);
      return false;
    } finally {
      this.#sending = undefined;
    }
  }

  async #sendBatch(): Promise<void> {
    let lineCount = 0;
    let length = 0;
    while (lineCount < this.#lines.length && length < MAX_BATCH_LENGTH) length += this.#lines[lineCount++]!.length;
    try {
      const reply = await this.#postJson("/v1/events", this.#lines.slice(0, lineCount).join("\n"), SEND_TIMEOUT_MS);
      const { rejected } = (await reply.json()) as { rejected: { reason: string }[] };
      if (rejected.length) this.#dropEvents(rejected.length, JSON.stringify(rejected[0]!.reason));
    } catch (error) {
      if (!(error instanceof HttpError && (error.status === 400 || error.status === 413))) throw error;
      this.#dropEvents(lineCount, error.message);
    }
    this.#lines.splice(0, lineCount);
    this.#bufferLength -= length;
  }

  async #postJson(path: string, body: string, timeoutMs: number): Promise<Response> {
    const signal = AbortSignal.timeout(timeoutMs);
    const reply = await fetch(this.#url + path, { method: "POST", headers: this.#headers, body, signal });
    if (!reply.ok) throw new HttpError(reply.status, await reply.text());
    return reply;
  }

  #dropEvents(eventCount: number, reason: string): void {
    this.droppedCount += eventCount;
    this.#warnOnce("rejected", `the worker rejected an event: ${reason}`);
  }

  #warnOnce(key: string, message: string): void {
    if (!this.#warnings.has(key)) process.emitWarning(message, "HaltwireWarning");
    this.#warnings.add(key);
  }
}

function describeError(error: unknown): string {
  const { cause, message } = error as Error;
  return cause instanceof Error && cause.message ? cause.message : message;
}
