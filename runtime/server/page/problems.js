// What went wrong and what to do about it, in the user's terms. A server's own messages are written for programmers.

const TOO_LONG = "That was too long for the model. Send less at a time.";
const FAILED = "The model failed. Try again, and if it goes on, look at the server's log.";
const FULL = "The server is full. Try again in a moment.";

/** By an error's code. Those that the protocol lacks are the page's own. */
const ERRORS = {
  context_length_exceeded: "That is more than the model can keep in mind. Send less, or start a new call.",
  fell_behind: "The call ended because the server could not keep up. Try again when it is less busy.",
  invalid_value: "The server could not take that. Change it, and try again.",
  queue_full: TOO_LONG,
  rate_limit_exceeded: "The call ended because it sent faster than this server allows. Start a new one.",
  resource_exhausted: FULL,
  server_error: FAILED,
  session_closed: "The call has ended. Start a new one to go on.",
  session_expired: "The call ended because nothing was said for a while. Carry on to start a new one.",
  too_large: TOO_LONG,
  unavailable: "The server was starting or stopping. Try again.",
  unsupported: "This model cannot do that. Try something else.",
  lost: "The connection was lost, so the call ended. Start a new one to go on.",
  silent: "The server stopped answering, so the call ended. Start a new one to go on.",
  not_taken: "The server did not take the call. Try again. A proxy in front of it must pass WebSockets, from an origin that it allows.",
};

const LONG_INSTRUCTIONS = "The call did not start: the instructions are too long for this model. Shorten them in Settings.";
const BAD_SETTINGS = "The call did not start: the server refused the voice or the instructions. Change them in Settings.";
const REFUSED_SETTINGS = {
  context_length_exceeded: LONG_INSTRUCTIONS,
  queue_full: LONG_INSTRUCTIONS,
  too_large: LONG_INSTRUCTIONS,
  invalid_value: BAD_SETTINGS,
  unsupported: BAD_SETTINGS,
};

/** By the state of a server that takes no calls. */
export const OUTAGES = {
  warming: "The server is loading its model. This page will go on when it is ready.",
  stopping: "The server is shutting down. This page will go on when it is back.",
  failed: "The server's model has stopped working. Restart the server, and this page will go on.",
  full: FULL,
  unreachable: "The server does not answer. Check that it is running, and this page will go on.",
};

/** `starting` says that the call had sent nothing but its settings. */
export function explain(code, starting = false) {
  return (starting && REFUSED_SETTINGS[code]) || ERRORS[code] || "The server refused that. Try again.";
}
