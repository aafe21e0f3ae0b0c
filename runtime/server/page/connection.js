// A call's socket: it starts with the call's settings or not at all, and says why it ended.

import { explain } from "./problems.js";
import { dial } from "./server.js";

const OPENING_MS = 15000;
const QUIET_MS = 2000;
const CLOSE_CODES = { 1009: "too_large", 1011: "server_error", 1013: "unavailable" };

export class Connection {
  #socket;
  #listener;
  #opening;
  #unsent = []; // null once the server has taken the settings
  #created = false;
  #lastError = null; // the code of the last event, if that was an error
  #sentAt = 0; // on the clock of performance.now()
  #receivedAt = 0;

  /** `listener` has receive(event) and dropped(problem). */
  constructor({ model, key }, session, listener) {
    this.#listener = listener;
    this.#socket = dial(model, key);
    this.#socket.onmessage = ({ data }) => this.#receive(JSON.parse(data), session);
    this.#socket.onclose = ({ code, wasClean }) => {
      this.#drop((wasClean && this.#lastError) || CLOSE_CODES[code] || (this.#created ? "lost" : "not_taken"));
    };
    this.#opening = setTimeout(() => this.#drop("not_taken"), OPENING_MS);
  }

  get started() {
    return this.#unsent === null;
  }

  get closed() {
    return this.#socket.onclose === null;
  }

  send(type, fields) {
    if (this.started) this.#write(type, fields);
    else this.#unsent.push([type, fields]);
  }

  /** The server ends a call in which nothing is sent. An update that changes nothing counts. */
  keepAlive() {
    if (this.started && performance.now() - this.#sentAt > QUIET_MS) {
      this.#write("session.update", { session: { type: "realtime" } });
    }
  }

  /** The server seems to be gone, and a socket may never notice. Only events that still arrive outweigh that. */
  doubt() {
    if (!this.closed && performance.now() - this.#receivedAt > QUIET_MS) this.#drop("silent");
  }

  close() {
    clearTimeout(this.#opening);
    this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close(1000);
  }

  #write(type, fields) {
    this.#sentAt = performance.now();
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  #receive(event, session) {
    this.#receivedAt = performance.now();
    this.#lastError = event.type === "error" ? event.error.code : null;
    if (event.type === "session.created") {
      clearTimeout(this.#opening);
      this.#created = true;
      this.#write("session.update", { session });
    } else if (!this.started && event.type === "error") {
      this.#drop(event.error.code);
    } else if (!this.started && event.type === "session.updated") {
      for (const [type, fields] of this.#unsent) this.#write(type, fields);
      this.#unsent = null;
    } else {
      this.#listener.receive(event);
    }
  }

  #drop(code) {
    this.close();
    this.#listener.dropped(explain(code, this.#created && !this.started));
  }
}
