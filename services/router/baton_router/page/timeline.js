// Draws an answer's way through the fleet: a lane for the router and for each worker, and a bar for each phase.

import { bar, duration, make } from "./dom.js";

const PHASES = {
  preprocess: "The router reads the request, and turns it into tokens",
  queue: "It waits for a worker, or for its turn there",
  prefill: "A worker computes the prompt",
  transfer: "Its KV travels",
  decode: "A worker writes the answer",
  resume: "The answer stands still, until it goes on from its tokens",
  send: "The last of the answer goes to the client",
};
const CAUSES = {
  crash: "died",
  freeze: "froze",
  drain: "was told to stop",
  failure: "failed",
  isolation: "was cleared for another request",
  rebalance: "had more than its share",
  slow_client: "got too far ahead of this page",
};

/** `phases` are the router's report, in seconds since the request arrived. */
export function drawTimeline(phases) {
  const whole = Math.max(phases.at(-1).end, 1e-6);
  const lanes = [...new Set(phases.map((each) => each.worker))].map((worker) => {
    const bars = phases
      .filter((each) => each.worker === worker)
      .map(({ phase, start, end }) => bar(phase, start / whole, end / whole, `${phase}, ${duration(end - start)}`));
    return [make("span.lane", worker ?? "router"), make("div.track", bars)];
  });
  const axis = make("div.axis", make("span", "0"), make("span", duration(whole / 2)), make("span", duration(whole)));
  return [make("div.lanes", ...lanes, axis), make("ul.legend", totals(phases)), ...resumes(phases)];
}

function totals(phases) {
  return Object.entries(PHASES).map(([phase, meaning]) => {
    const own = phases.filter((each) => each.phase === phase);
    const seconds = own.reduce((sum, each) => sum + each.end - each.start, 0);
    const item = make("li", `${phase} `, make("b", duration(seconds)));
    item.dataset.kind = phase;
    item.title = meaning;
    return own.length && item;
  });
}

function resumes(phases) {
  return phases.flatMap((each, index) => {
    if (!each.cause) return [];
    const from = phases.slice(0, index).findLast((other) => other.worker)?.worker ?? "A worker";
    const to = each.worker ?? phases[index + 1]?.worker;
    const then = to ? `The answer resumed on ${to}.` : "No other worker has taken the answer.";
    return [make("p.resume", `At ${duration(each.start)}, ${from} ${CAUSES[each.cause] ?? each.cause}. ${then}`)];
  });
}
