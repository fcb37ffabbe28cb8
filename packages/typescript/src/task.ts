// One run of one agent.

import { randomUUID } from "node:crypto";
import type { Connection } from "./connection.ts";
import { encodeArguments, encodeText, MAX_CHECK_TEXT_LENGTH, MAX_EVENT_TEXT_LENGTH } from "./encoding.ts";
import { Blocked, Drained, Halted, Stopped } from "./errors.ts";
import type { CheckRequest, Event } from "./schema.ts";

const POLL_INTERVAL_MS = 1000;
const OUTCOMES_BY_ERROR_NAME: Record<string, Outcome> = { TimeoutError: "timeout", AbortError: "aborted" };

export type Outcome = NonNullable<Event["outcome"]>;
export type Labels = Record<string, string>;

type HeaderField = "type" | "task_id" | "root_id" | "id" | "time" | "task_type" | "agent" | "labels";
type OtherTypeField = "action" | "selector" | "outcome" | "ok" | "source" | "command_id" | "reason" | "timeout_s";

/** The optional fields of a step or an end event. `result` and `error` may be any value. */
export type EventFields = Omit<Event, HeaderField | OtherTypeField | "result" | "error"> & {
  result?: unknown;
  error?: unknown;
};

export interface TaskOptions {
  id?: string;
  /** The root task in another process, if this is its sub-task. */
  rootId?: string;
  labels?: Labels;
  /** Gives the task its `site` label from the start. */
  url?: string;
}

export class Task {
  readonly id: string;
  readonly rootId: string;
  readonly #connection: Connection;
  readonly #header: { task_type: string; agent: string; labels: Labels };
  readonly #controller = new AbortController();
  readonly #nudgeIds = new Set<string>();
  #nudges: string[] = [];
  #url: string | undefined;
  #pollTimer: NodeJS.Timeout | undefined;
  #isOpen = false;
  #isModelFailing = false;

  /** Use `Client.run` or `Client.start`. */
  constructor(connection: Connection, agent: string, taskType: string, options: TaskOptions) {
    this.id = options.id ?? randomUUID();
    this.rootId = options.rootId ?? this.id;
    this.#connection = connection;
    this.#header = { task_type: taskType, agent, labels: options.labels ?? {} };
    this.#url = encodeText(options.url, MAX_EVENT_TEXT_LENGTH);
  }

  /** Aborts with a `Stopped` reason within about a second of a halt. Pass it to model calls and `fetch`. */
  get signal(): AbortSignal {
    if (this.#isOpen) this.#pollTimer ??= setInterval(() => this.check().catch(() => {}), POLL_INTERVAL_MS).unref();
    return this.#controller.signal;
  }

  /** Report a step that has happened, and then check. Rejects with `Stopped`. */
  async step(action: string, fields: EventFields = {}): Promise<void> {
    this.report(action, fields);
    await this.check();
  }

  /** Report a step without a check. It does not block. */
  report(action: string, fields: EventFields = {}): void {
    this.#isModelFailing = Boolean(fields.model && fields.error);
    const encodedFields = encodeFields(fields);
    this.#url = encodedFields.url || this.#url;
    this.#sendEvent({ ...encodedFields, type: "step", action });
  }

  /** Reject with `Stopped` if the task must stop, or with `Blocked` if a rule refuses `action` with `args`. */
  check(action?: string, args?: unknown): Promise<void> {
    return this.#checkTask({ action, args: encodeArguments(args, MAX_CHECK_TEXT_LENGTH) });
  }

  /** Return the nudges that checks have received since the last call, as texts for the next prompt. */
  popNudges(): string[] {
    return this.#nudges.splice(0);
  }

  /** Report a wait for a person or another system. The next event ends it. */
  wait(reason: string, timeoutS?: number): void {
    this.#sendEvent({ type: "wait", reason, timeout_s: timeoutS });
  }

  /** Report an outside check of whether the task took effect. */
  verdict(ok: boolean, source?: string): void {
    this.#sendEvent({ type: "verdict", ok, source });
  }

  /** Only the first call has an effect. */
  end(outcome: Outcome = "success", fields: EventFields = {}): void {
    if (this.#isOpen) this.#sendEvent({ ...encodeFields(fields), type: "end", outcome });
    this.detach();
  }

  /** Leave the task open, for a later task with the same `id` to continue. */
  detach(): void {
    this.#isOpen = false;
    clearInterval(this.#pollTimer);
  }

  /** Run `body` as a sub-task, which shares this task's budget and halts. */
  async run<T>(taskType: string, body: (task: Task) => T | PromiseLike<T>, options: TaskOptions = {}): Promise<T> {
    this.#controller.signal.throwIfAborted();
    const labels = { ...this.#header.labels, ...options.labels };
    const task = new Task(this.#connection, this.#header.agent, taskType, { ...options, rootId: this.rootId, labels });
    await Task.beginRun(task);
    return Task.runBody(task, body);
  }

  /** @internal */
  static async beginRun(task: Task): Promise<void> {
    await task.#checkTask({ starting: true });
    task.#isOpen = true;
    task.#sendEvent({ ...task.#header, type: "start", url: task.#url });
  }

  /** @internal */
  static async runBody<T>(task: Task, body: (task: Task) => T | PromiseLike<T>): Promise<T> {
    const { signal } = task.#controller;
    try {
      const value = await body(task);
      // A stream reports a halt or a model error as a part, and then ends normally.
      if (task.#isOpen) signal.throwIfAborted();
      task.end(task.#isModelFailing ? "failed" : "success");
      return value;
    } catch (caught) {
      const error = signal.aborted ? signal.reason : caught;
      const outcome = error instanceof Stopped ? "halted" : OUTCOMES_BY_ERROR_NAME[(error as Error)?.name];
      task.end(outcome ?? "failed", { error });
      throw error;
    } finally {
      if (!task.#connection.isRetrying) await task.#connection.flush();
    }
  }

  async #checkTask(fields: Partial<CheckRequest>): Promise<void> {
    const { signal } = this.#controller;
    signal.throwIfAborted();
    try {
      const request = { task_id: this.id, root_id: this.rootId, ...this.#header, url: this.#url, ...fields };
      const { allow, nudges, reason, command, rule } = await this.#connection.checkTask(request);
      for (const { id, message } of nudges ?? []) {
        if (message && !this.#nudgeIds.has(id)) this.#nudges.push(message);
        this.#nudgeIds.add(id);
      }
      if (rule) throw new Blocked(reason ?? rule, rule);
      if (!allow) throw new (command?.command === "drain" ? Drained : Halted)(reason ?? "", command ?? undefined);
    } catch (error) {
      if (error instanceof Stopped) this.#controller.abort(error);
      throw error;
    }
  }

  #sendEvent(fields: Partial<Event>): void {
    const header = { task_id: this.id, root_id: this.rootId, id: randomUUID(), time: getEventTime() };
    this.#connection.sendEvent({ ...fields, ...header });
  }
}

let lastEventTime = 0;

/** Strictly increasing, since the time orders a run's end and the next run's start within one millisecond. */
function getEventTime(): number {
  return (lastEventTime = Math.max(Date.now() / 1000, lastEventTime + 1e-5));
}

function encodeFields({ target, url, args, result, error, ...fields }: EventFields): Partial<Event> {
  return {
    ...fields,
    target: encodeText(target, MAX_EVENT_TEXT_LENGTH),
    url: encodeText(url, MAX_EVENT_TEXT_LENGTH),
    args: encodeArguments(args, MAX_EVENT_TEXT_LENGTH),
    result: encodeText(result, MAX_EVENT_TEXT_LENGTH),
    error: typeof error === "boolean" ? error : encodeText(error, MAX_EVENT_TEXT_LENGTH),
  };
}
