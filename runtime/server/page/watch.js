// Follows the server, which may stop, hang, or come back with a key or another model.

import { describeModel, health } from "./server.js";

const POLL_MS = 1500;

export class Watch {
  /** "ready", "locked", or one of the outages. */
  state = "loading";
  /** The last that was served. */
  model = null;
  key = "";
  /** Whether it can serve no call, not even an open one. One missed answer may be the network's fault. */
  gone = false;
  #wake;
  #refused = null; // the key that this run of the server has refused, which is not tried again

  /** Calls `onLook` after each look at the server. */
  async run(onLook) {
    for (;;) {
      const state = await this.#look();
      this.gone = state === "failed" || (state === "unreachable" && this.state === state);
      this.state = state;
      onLook();
      await new Promise((resolve) => setTimeout((this.#wake = resolve), POLL_MS));
    }
  }

  lookNow() {
    this.#wake?.();
  }

  unlock(key) {
    this.key = key;
    this.#refused = null;
    this.lookNow();
  }

  /** Whether the server has answered that `key` is not its key. */
  get refused() {
    return this.#refused === this.key;
  }

  async #look() {
    const running = await health();
    if (running !== "ready") {
      this.#refused = null;
      return running;
    }
    if (this.refused) return "locked";
    const key = this.key;
    const { state, model } = await describeModel(key);
    if (state === "locked") this.#refused = key;
    if (model && JSON.stringify(model) !== JSON.stringify(this.model)) this.model = model;
    return state;
  }
}
