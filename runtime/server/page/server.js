// Every address is relative to the page, so that it works behind a path prefix.

// The key travels in a WebSocket subprotocol, whose name must be an HTTP token.
export const SENDABLE_KEY = /^[\w!#$%&'*+.^`|~-]+$/;

const ANSWER_MS = 4000; // a server that has hung still takes connections
const HEALTH = { ready: "ready", loading: "warming", draining: "stopping", failed: "failed" };

/** The status and the JSON of an answer, as far as they come in time. */
async function get(path, headers) {
  const signal = AbortSignal.timeout(ANSWER_MS);
  const response = await fetch(path, { headers, signal, cache: "no-store" }).catch(() => null);
  return { status: response?.status, body: await response?.json().catch(() => null) };
}

/** "ready", "warming", "stopping", "failed" or "unreachable". */
export async function health() {
  return HEALTH[(await get("health")).body?.status] ?? "unreachable";
}

/** The `model` that is served, with the `state` "ready"; or only "locked", "full" or "unreachable". */
export async function describeModel(key) {
  const { status, body } = await get("v1/models", key ? { Authorization: `Bearer ${key}` } : {});
  if (body?.data?.[0]) return { state: "ready", model: body.data[0] };
  if (status === 401) return { state: "locked" };
  return { state: body?.error?.code === "resource_exhausted" ? "full" : "unreachable" };
}

export function dial(model, key) {
  const url = new URL("v1/realtime", document.baseURI);
  url.protocol = url.protocol.replace("http", "ws");
  url.searchParams.set("model", model.id);
  return new WebSocket(url, key ? ["realtime", `openai-insecure-api-key.${key}`] : []);
}
