// Draws /fleet: a card for each model, with its workers and its autoscaler's reasons.

import { bar, byId, count, make, number, update } from "./dom.js";

const DECISIONS_SHOWN = 4;
/** By model, newest first: what its autoscaler has said since the page was opened. */
const decisions = new Map();
let previous = { time: 0, workers: new Map() };

export function showFleet(fleet, listed) {
  const time = performance.now() / 1000;
  const workers = fleet.workers.map((worker) => ({ ...worker, ...rates(worker, time) }));
  previous = { time, workers: new Map(workers.map((worker) => [worker.address, worker])) };
  const names = new Set(fleet.models.map((model) => model.name));
  const strays = workers.filter((worker) => !names.has(worker.model));
  const cards = [
    ...fleet.problems.map((problem) => make("p.notice", problem)),
    ...fleet.models.map((model) => modelCard(model, workers, listed)),
    strays.length && make("article.card", make("h2", "Other workers"), strays.map(workerRow)),
  ];
  update(byId("fleet"), cards.filter(Boolean));
}

/** A worker's totals start again when it does. */
function rates(worker, time) {
  const before = previous.workers.get(worker.address) ?? worker;
  const rate = (total) => Math.max(0, worker[total] - before[total]) / (time - previous.time);
  return { promptRate: rate("prompt_tokens_computed"), tokenRate: rate("generated_tokens") };
}

function modelCard(model, allWorkers, listed) {
  const workers = allWorkers.filter((worker) => worker.model === model.name);
  workers.sort((a, b) => b.role.localeCompare(a.role) || a.id.localeCompare(b.id, "en", { numeric: true }));
  const card = listed.find((each) => each.id === model.name);
  const adapters = listed.filter((each) => each.parent === model.name).map((each) => each.id);
  const facts = [
    card?.tasks.join(", "),
    card?.max_model_len && `up to ${count(card.max_model_len, "token")}`,
    adapters.length && `adapters: ${adapters.join(", ")}`,
  ];
  return make(
    "article.card",
    make("h2", model.name),
    make("p.quiet", facts.filter(Boolean).join(" · ")),
    workers.length ? workers.map(workerRow) : make("p.notice", "No worker serves it yet."),
    autoscaler(model),
  );
}

function workerRow(worker) {
  const role = make("span.role", worker.role);
  role.dataset.kind = worker.role;
  const unready = worker.problem ? "left out" : "down";
  const state = make("span.state", worker.leaving ? "leaving" : worker.ready ? "ready" : unready);
  state.dataset.state = worker.leaving ? "partly" : worker.ready ? "ready" : "down";
  // A folder has no revision, so the weights tell its versions apart.
  const keys = ["revision", "weights"].filter((key) => worker[key]);
  const version = keys.map((key) => `${key}\u00a0${worker[key].slice(0, 8)}`);
  const facts = [worker.address, ...version, worker.role !== worker.first_role && `started as ${worker.first_role}`];
  const troubles = [
    worker.problem && `It is left out: ${worker.problem}.`,
    worker.store_failing && "It cannot use the KV store.",
    worker.unreachable.length && `It cannot pull KV from ${worker.unreachable.join(", ")}.`,
    worker.kernel_fallbacks && `${count(worker.kernel_fallbacks, "GPU kernel")} failed the check.`,
  ];
  return make(
    "div.worker",
    make("div.row", make("h3", worker.id ?? worker.address), worker.role && role, state),
    worker.id && make("p.quiet.small", facts.filter(Boolean).join(" · ")),
    troubles.filter(Boolean).map((trouble) => make("p.notice", trouble)),
    worker.kv_blocks_total && [load(worker), cache(worker)],
  );
}

function load(worker) {
  const figures = {
    running: worker.running,
    waiting: worker.waiting,
    "prompt tokens/s": worker.promptRate,
    "answer tokens/s": worker.tokenRate,
  };
  const figure = ([name, value]) => make(value ? "div" : "div.quiet", make("dt", name), make("dd", number(value)));
  return make("dl", Object.entries(figures).map(figure));
}

function cache({ kv_blocks_used: used, kv_blocks_cached: cached, kv_blocks_total: total }) {
  return make(
    "div.cache",
    make("div.track", bar("cached", 0, Math.min(1, cached / total), "Cached"), bar("used", 0, used / total, "In use")),
    make("p.quiet.small", `KV blocks: ${number(used)} in use and ${number(cached)} cached, of ${number(total)}`),
  );
}

function autoscaler({ name, wanted }) {
  if (!wanted) return null;
  const { prefill, decode } = wanted.roles ?? wanted;
  const what = `${prefill} prefill and ${decode} decode`;
  const history = decisions.get(name) ?? [];
  const isSame = history[0]?.what === what && history[0].reason === wanted.reason;
  const since = isSame ? history[0].since : new Date().toLocaleTimeString();
  decisions.set(name, [{ ...wanted, what, since }, ...history.slice(+isSame)].slice(0, DECISIONS_SHOWN));
  const lines = decisions.get(name).map((each) => {
    const sentence = make("span", make("b", `${each.what} (${each.reason})`), `: ${each.detail}.`);
    return make("li", make("time.quiet", each.since), sentence);
  });
  return make("div.autoscaler", make("h3", "The autoscaler wants"), make("ol", lines));
}
