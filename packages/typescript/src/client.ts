// The client, created once per process.

import { hostname } from "node:os";
import { Connection } from "./connection.ts";
import { type Labels, Task, type TaskOptions } from "./task.ts";

export interface ClientOptions {
  /** A worker's URL. The default is HALTWIRE_URL, or else http://127.0.0.1:4318. */
  url?: string;
  /** The default is HALTWIRE_AGENT_TOKEN. */
  token?: string;
  /** The default is the host name. */
  agent?: string;
  labels?: Labels;
  /** Fail closed: checks reject with `Offline` once the commands have not been confirmed for this many seconds. */
  maxOfflineS?: number;
}

export class Client {
  readonly #connection: Connection;
  readonly #agent: string;
  readonly #labels: Labels;

  constructor(options: ClientOptions = {}) {
    const url = options.url ?? (process.env.HALTWIRE_URL || "http://127.0.0.1:4318");
    const token = options.token ?? process.env.HALTWIRE_AGENT_TOKEN;
    this.#connection = new Connection(url.trim(), token?.trim(), options.maxOfflineS ?? Infinity);
    this.#agent = options.agent ?? hostname();
    this.#labels = { ...parseLabelList(process.env.HALTWIRE_LABELS ?? ""), ...options.labels };
  }

  /** Run `body` as a task, and end the task with the outcome of `body`. Rejects with `Stopped` on a halt or a drain. */
  async run<T>(taskType: string, body: (task: Task) => T | PromiseLike<T>, options: TaskOptions = {}): Promise<T> {
    return Task.runBody(await this.start(taskType, options), body);
  }

  /** Start a task that the caller ends. Rejects with `Stopped` if a command refuses it. */
  async start(taskType: string, options: TaskOptions = {}): Promise<Task> {
    const rootId = options.rootId ?? (process.env.HALTWIRE_ROOT_ID || undefined); // set by `haltwire exec`
    const labels = { ...this.#labels, ...options.labels };
    const task = new Task(this.#connection, this.#agent, taskType, { ...options, rootId, labels });
    await Task.beginRun(task);
    return task;
  }

  /** Send the buffered events. Resolves to false if the worker could not be reached. */
  flush(): Promise<boolean> {
    return this.#connection.flush();
  }

  /** The number of events that the worker rejected, or that did not fit in the send buffer. */
  get dropped(): number {
    return this.#connection.droppedCount;
  }
}

/** Parse `name=value,name=value` with percent escapes. */
function parseLabelList(text: string): Labels {
  const pairs = new URLSearchParams(text.replace(/[+&]/g, encodeURIComponent).replaceAll(",", "&"));
  return Object.fromEntries(Array.from(pairs, ([name, value]) => [name.trim(), value.trim()]));
}
