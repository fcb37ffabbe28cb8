import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { Blocked, Client, Drained, Halted, Offline, Unauthorized } from "haltwire-client";
import { startProxy, submitRequest, waitUntil } from "./support.ts";

test("a task and its sub-task report their steps and outcomes", async (context) => {
  const proxy = await startProxy(context);
  const run = new Client({ url: proxy.url, labels: { team: "a" } }).run(
    "parent",
    async (task) => {
      await task.step("open", { args: { page: 1n }, result: { rows: 2 } });
      await task.run("child", () => Promise.reject(new DOMException("slow", "TimeoutError")));
    },
    { id: "tree" },
  );
  await assert.rejects(run, { name: "TimeoutError" });
  assert.deepEqual(
    proxy.events.map((event) => [
      event.type,
      event.task_id === "tree",
      event.root_id,
      event.outcome ?? event.labels?.team,
    ]),
    [
      ["start", true, "tree", "a"],
      ["step", true, "tree", undefined],
      ["start", false, "tree", "a"],
      ["end", false, "tree", "timeout"],
      ["end", true, "tree", "timeout"],
    ],
  );
  assert.deepEqual([proxy.events[1].args, proxy.events[1].result], [{ page: "1" }, '{"rows":2}']);
});

test("cyclic and oversized values are accepted, and stay distinct", async (context) => {
  const proxy = await startProxy(context);
  const client = new Client({ url: proxy.url });
  const cyclic: any = { name: "\ud800" };
  cyclic.self = cyclic;
  await client.run("large", async (task) => {
    await task.step("read", { args: cyclic });
    for (const suffix of "ab") {
      const value = "\u0001".repeat(2_000_000) + suffix;
      await task.step("read", { target: value, url: value, args: { value }, result: value, error: value });
      await task.check("read", { value });
    }
  });
  assert.equal(client.dropped, 0);
  assert.notEqual(proxy.events[2].result, proxy.events[3].result);
});

test("a halt aborts the signal of a task that makes no check", async (context) => {
  const proxy = await startProxy(context);
  const run = new Client({ url: proxy.url }).run("idle", async (task) => {
    const aborted = once(task.signal, "abort");
    await submitRequest("halt", { scope: { task_type: "idle" }, reason: "a bad deploy" });
    await aborted;
  });
  await assert.rejects(run, (error) => error instanceof Halted && error.command?.reason === "a bad deploy");
  assert.equal(proxy.events.at(-1).outcome, "halted");
});

test("a drain refuses a new task and not a running one", async () => {
  const client = new Client({ labels: { team: "drained" } });
  const task = await client.start("price");
  await submitRequest("halt", { scope: { team: "drained" }, reason: "over budget", drain: true });
  await assert.rejects(client.start("price"), Drained);
  await task.step("open");
  task.end();
});

test("a command on a site applies from the task's start, and from the step that reaches the site", async () => {
  const client = new Client();
  const url = "https://halted.example/kettle";
  await submitRequest("halt", { scope: { site: "halted.example" }, reason: "blocked by the site" });
  await assert.rejects(client.start("price", { url }), Halted);
  await assert.rejects(
    client.run("price", (task) => task.step("open", { url }), { url: "https://other.example/" }),
    Halted,
  );
});

test("a block rule refuses the action and the task continues", async () => {
  await new Client().run("support", async (task) => {
    await assert.rejects(
      task.check("refund", { amount: 900 }),
      (error) => error instanceof Blocked && error.rule === "large_refund",
    );
    await task.check("refund", { amount: 9 });
  });
});

test("an outage stops no task and loses no event", async (context) => {
  const proxy = await startProxy(context);
  proxy.failureStatus = 503;
  await new Client({ url: proxy.url }).run("outage", (task) => task.step("open"));
  await assert.rejects(new Client({ url: proxy.url, maxOfflineS: 0 }).start("outage"), Offline);
  proxy.failureStatus = 0;
  await waitUntil(() => proxy.events.length);
  assert.deepEqual(
    proxy.events.map((event) => event.type),
    ["start", "step", "end"],
  );
});

test("a rejected token and an invalid id reject the first task", async (context) => {
  const proxy = await startProxy(context);
  await assert.rejects(new Client({ url: proxy.url }).start("price", { id: "x".repeat(600) }), /task_id/);
  proxy.failureStatus = 401;
  await assert.rejects(new Client({ url: proxy.url }).start("price"), Unauthorized);
});
