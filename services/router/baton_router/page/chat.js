// The chat box. Each answer is followed by its timeline, which grows while it streams.

import { streamChat } from "./api.js";
import { byId, count, make, update } from "./dom.js";
import { drawTimeline } from "./timeline.js";

const REDRAW_MS = 100;
let messages = [];
/** The controller of the answer that is streaming. */
let running = null;

export function offerModels(models) {
  const names = models.filter((model) => model.tasks.includes("generate")).map((model) => model.id);
  update(byId("model"), names.map((name) => new Option(name, name)));
  byId("chat").hidden = !names.length;
}

/** It stays at the end of the chat, unless the reader has scrolled away. */
function following(change) {
  const turns = byId("turns");
  const isAtEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (isAtEnd) turns.scrollTop = turns.scrollHeight;
}

async function ask(content, signal) {
  const history = messages;
  const question = { role: "user", content };
  const answer = { reasoning: "", content: "", notes: [], problem: "", phases: null, reportedAt: 0 };
  const view = make("div.answer");
  const redraw = () => following(() => update(view, drawAnswer(answer)));
  view.ariaBusy = "true";
  byId("turns").append(make("p.question", content), view);
  view.scrollIntoView({ block: "nearest" });
  const timer = setInterval(redraw, REDRAW_MS);
  try {
    const body = { model: byId("model").value, messages: [...history, question] };
    for await (const { chunk, phases } of streamChat(body, signal)) {
      if (phases) Object.assign(answer, { phases, reportedAt: performance.now() });
      else takeChunk(answer, chunk);
    }
  } catch (error) {
    if (signal.aborted) answer.notes.push("Stopped");
    else answer.problem = error.message;
  }
  clearInterval(timer);
  redraw();
  view.ariaBusy = "false";
  if (answer.content) history.push(question, { role: "assistant", content: answer.content });
}

function takeChunk(answer, { error, choices, usage }) {
  if (error) throw new Error(error.message);
  for (const { delta, finish_reason } of choices) {
    answer.content += delta.content ?? "";
    answer.reasoning += delta.reasoning ?? delta.reasoning_content ?? "";
    if (finish_reason === "length") answer.notes.push("Cut off at the limit");
  }
  if (usage) {
    const cached = usage.prompt_tokens_details.cached_tokens;
    answer.notes.push(`${count(usage.prompt_tokens, "prompt token")}, ${cached} of them cached`);
    answer.notes.push(count(usage.completion_tokens, "answer token"));
    answer.reportedAt = 0; // the last report came with it
  }
}

function drawAnswer({ reasoning, content, notes, problem, phases, reportedAt }) {
  // The router reports only when a phase ends, so the present one grows by this page's clock.
  const since = reportedAt && (performance.now() - reportedAt) / 1000;
  const upToNow = phases?.with(-1, { ...phases.at(-1), end: phases.at(-1).end + since });
  return [
    make("p.reasoning", reasoning),
    make("p.text", content),
    make("p.notice", problem),
    make("figure.timeline", upToNow && drawTimeline(upToNow), make("figcaption.quiet", notes.join(" · "))),
  ];
}

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  const content = byId("message").value.trim();
  if (running || !content) return running?.abort();
  running = new AbortController();
  byId("message").value = "";
  byId("send").textContent = "Stop";
  await ask(content, running.signal);
  byId("send").textContent = "Send";
  running = null;
});

byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("ask").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  byId("turns").replaceChildren();
});
