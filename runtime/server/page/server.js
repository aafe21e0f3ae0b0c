// Every address is relative to the page, so that it works behind a path prefix.

// The key travels in a WebSocket subprotocol, whose name must be an HTTP token.
export const SENDABLE_KEY = /^[\w!#$%&'*+.^`|~-]+$/;

/** "ready", "warming" or "unreachable". */
export async function health() {
  const response = await fetch("health", { cache: "no-store" }).catch(() => null);
  if (response?.ok) return "ready";
  return response?.status === 503 ? "warming" : "unreachable";
}

/** The model that is served, or null if the key is missing or wrong. */
export async function describeModel(key) {
  const response = await fetch("v1/models", { headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (response.status === 401) return null;
  if (!response.ok) throw new Error(`it answered with status ${response.status}`);
  return (await response.json()).data[0];
}

export function dial(model, key) {
  const url = new URL("v1/realtime", document.baseURI);
  url.protocol = url.protocol.replace("http", "ws");
  url.searchParams.set("model", model.id);
  return new WebSocket(url, key ? ["realtime", `openai-insecure-api-key.${key}`] : []);
}
