// Asks for the key if there is one, and then keeps the page up to date.

import { get, hasKey, setKey } from "./api.js";
import { offerModels } from "./chat.js";
import { byId, count } from "./dom.js";
import { showFleet } from "./fleet.js";

const REFRESH_MS = 1000;

function summarize(state, text) {
  byId("summary").dataset.state = state;
  if (byId("summary").textContent !== text) byId("summary").textContent = text; // or it would be read out again
}

function setLocked(isLocked) {
  byId("unlock").hidden = !isLocked;
  document.querySelector("main").hidden = isLocked;
}

async function askForKey() {
  summarize("down", "Locked");
  setLocked(true);
  byId("key-problem").hidden = !hasKey();
  byId("key").select();
  await new Promise((resolve) => byId("unlock").addEventListener("submit", resolve, { once: true }));
  setKey(byId("key").value.trim());
  byId("key").value = "";
}

async function refresh() {
  const [fleet, { data: models }] = await Promise.all([get("fleet"), get("v1/models")]);
  const ready = fleet.workers.filter((worker) => worker.ready).length;
  const state = !ready ? "down" : ready < fleet.workers.length ? "partly" : "ready";
  summarize(state, `${ready} of ${count(fleet.workers.length, "worker")} ready`);
  showFleet(fleet, models);
  offerModels(models);
  setLocked(false);
}

byId("unlock").addEventListener("submit", (event) => event.preventDefault());
while (true) {
  try {
    if (!document.hidden) await refresh();
    byId("fleet").classList.remove("stale");
  } catch (error) {
    if (error.status === 401) {
      await askForKey();
      continue;
    }
    summarize("down", "The router does not answer");
    byId("fleet").classList.add("stale");
  }
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
