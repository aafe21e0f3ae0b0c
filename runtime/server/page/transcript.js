// What anyone says reaches the document as text nodes alone, so it can never become markup.

const SPEAKERS = { user: "You", assistant: "Model" };
const FOLLOW_PIXELS = 48;
const LETTERS_PER_SECOND = 17; // of speech whose length is not known
const WORDS = new Intl.Segmenter(undefined, { granularity: "word" });

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export class Transcript {
  #log;
  #scroller;
  #following = true; // the newest words stay in view, unless the reader has scrolled back
  #top = 0;

  constructor(log, scroller) {
    this.#log = log;
    this.#scroller = scroller;
    // Only a move upwards is the reader's. The end also leaves the view when words are added, or a keyboard opens.
    scroller.onscroll = () => {
      const { scrollHeight, scrollTop, clientHeight } = scroller;
      if (scrollHeight - scrollTop - clientHeight < FOLLOW_PIXELS) this.#following = true;
      else if (scrollTop < this.#top) this.#following = false;
      this.#top = scrollTop;
    };
    const sizes = new ResizeObserver(() => this.#following && this.follow());
    for (const node of [log, scroller]) sizes.observe(node);
  }

  /** Takes the next place. The message shows once it has words, which may come after the reply to it has begun. */
  add(role) {
    const message = new Message(role);
    this.#log.append(message.node);
    return message;
  }

  /** Marks where the model's memory ends. */
  divide() {
    if (this.#log.lastElementChild?.matches(".message")) this.#log.append(element("p", "divider", "Call ended"));
  }

  /** Goes to the newest words, and stays with them. */
  follow() {
    this.#following = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#top = this.#scroller.scrollTop;
  }
}

class Message {
  #words = element("p", "words");
  #remark = element("p", "remark");
  #pieces = []; // each has `text`, and the `seconds` where it begins

  constructor(role) {
    this.node = element("div", `message ${role}`);
    this.node.hidden = true;
    this.#words.dir = "auto";
    this.node.append(element("p", "speaker", SPEAKERS[role]), this.#words, this.#remark);
  }

  /** Whether the server has yet to take it. */
  set pending(pending) {
    this.node.classList.toggle("pending", pending);
  }

  /** `seconds` is where these words begin in the reply's audio. */
  append(text, seconds = 0) {
    if (this.node.hidden) text = text.trimStart();
    if (!text) return;
    if (this.#pieces.at(-1)?.seconds === seconds) this.#pieces.at(-1).text += text;
    else this.#pieces.push({ text, seconds });
    this.#words.append(text);
    this.node.hidden = false;
  }

  replace(text) {
    this.#pieces = [];
    this.#words.replaceChildren();
    this.node.hidden = true;
    this.append(text);
  }

  remark(text) {
    this.#remark.textContent = text;
  }

  /** Playback stopped at `played` of the `total` seconds that came, which are all there were if `whole`. */
  cut(cause, played, total, whole) {
    if (!this.#pieces.length) return;
    const text = this.#pieces.map((piece) => piece.text).join("");
    let heard = 0; // characters. Within a piece, they are taken to be evenly spaced in time
    this.#pieces.forEach(({ text: { length }, seconds }, index) => {
      const end = this.#pieces[index + 1]?.seconds ?? Math.max(total, whole ? 0 : seconds + length / LETTERS_PER_SECOND);
      if (played > seconds) heard += length * Math.min(1, (played - seconds) / (end - seconds));
    });
    const at = WORDS.segment(text).containing(heard)?.index ?? text.length;
    this.#words.replaceChildren(text.slice(0, at), element("span", "unheard", text.slice(at)));
    this.remark(`${cause} after ${Math.max(0, played - this.#pieces[0].seconds).toFixed(1)} s`);
  }
}
