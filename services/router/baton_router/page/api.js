// Calls to the router that served this page, under whatever path that was.

const ROOT = new URL("..", import.meta.url);
const KEY = `baton key for ${ROOT.pathname}`;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

export const setKey = (key) => sessionStorage.setItem(KEY, key);

async function call(path, options) {
  // A header holds bytes, and the router compares them with the key's UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem(KEY) ?? ""));
  const headers = { ...options.headers, ...(key && { "X-Api-Key": key }) };
  const response = await fetch(new URL(path, ROOT), { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error is no JSON
  throw new Refusal(response.status, body?.error?.message ?? `The server answered with status ${response.status}.`);
}

export const get = async (path) => (await call(path, { signal: AbortSignal.timeout(10_000) })).json();

/** Yields each chunk of a chat's answer as {chunk}, and each report of its phases as {phases}. */
export async function* streamChat(body, signal) {
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-Baton-Timeline": "1" },
    body: JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith(": timeline ")) yield { phases: JSON.parse(line.slice(": timeline ".length)) };
      if (line.startsWith("data: ")) yield { chunk: JSON.parse(line.slice("data: ".length)) };
    }
  }
  throw new Error("The connection closed before the answer had ended.");
}
