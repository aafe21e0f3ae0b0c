// What anyone says reaches the document through textContent alone, so it can never become markup.

const SPEAKERS = { user: "You", assistant: "Model" };
const FOLLOW_PIXELS = 48;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export class Transcript {
  #log;
  #scroller;

  constructor(log, scroller) {
    this.#log = log;
    this.#scroller = scroller;
  }

  /** Takes the next place. The message shows once it has words, which may come after the reply to it has begun. */
  add(role) {
    const message = new Message(role, (change) => this.#follow(change));
    this.#log.append(message.node);
    return message;
  }

  /** Marks where the model's memory ends. */
  divide() {
    if (!this.#log.lastElementChild?.matches(".message")) return;
    this.#follow(() => this.#log.append(element("p", "divider", "Call ended")));
  }

  /** Keeps the newest words in view, unless the reader has scrolled back. */
  #follow(change) {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    change();
    if (scrollHeight - scrollTop - clientHeight < FOLLOW_PIXELS) this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }
}

class Message {
  #words = element("p", "words");
  #remark = element("p", "remark");
  #pieces = [];
  #follow;

  constructor(role, follow) {
    this.#follow = follow;
    this.node = element("div", `message ${role}`);
    this.node.hidden = true;
    this.#words.dir = "auto";
    this.node.append(element("p", "speaker", SPEAKERS[role]), this.#words, this.#remark);
  }

  /** `seconds` is where these words begin in the message's audio. */
  append(text, seconds = 0) {
    const span = element("span", "", this.node.hidden ? text.trimStart() : text);
    if (!span.textContent) return;
    this.#pieces.push({ span, seconds });
    this.#follow(() => {
      this.#words.append(span);
      this.node.hidden = false;
    });
  }

  replace(text) {
    this.#pieces = [];
    this.#words.replaceChildren();
    this.node.hidden = true;
    this.append(text);
  }

  remark(text) {
    this.#follow(() => (this.#remark.textContent = text));
  }

  /** Playback stopped at `played` seconds. */
  cut(played) {
    for (const { span, seconds } of this.#pieces) span.classList.toggle("unheard", seconds >= played);
    this.remark(`Interrupted after ${played.toFixed(1)} s`);
  }
}
