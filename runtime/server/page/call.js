// One conversation, in the OpenAI Realtime protocol.

import { Connection } from "./connection.js";
import { RATE, VOICED, decode, encode, level } from "./pcm.js";
import { explain } from "./problems.js";
import { Speaker } from "./speaker.js";

const FORMAT = { type: "audio/pcm", rate: RATE };
const BREATH_MS = 700; // a frame model that is quiet for longer has stopped speaking
const PARAGRAPH_MS = 2000; // and after this long without text, its next words start a new message
const THOUGHT_MS = 10000; // a model may choose not to answer speech, and does not say so
const MOST_BACKLOG_SECONDS = 0.3; // beyond this a frame model's silence is skipped, or each stall would add delay for good

export class Call {
  #model;
  #transcript;
  #listener;
  #connection;
  #speaker = new Speaker();
  #typed = new Map(); // the user's written messages that the server has not taken yet, by item id
  #turns = new Map(); // the user's spoken messages, by item id
  #reply = null; // the open response: its item, message, and seconds of audio so far
  #requests = 0;
  #asked = null; // the id and message of the text whose response is wanted, and has not been opened yet
  #hearing = false;
  // Times, on the clock of performance.now()
  #expectedUntil = 0; // a response to the user's speech
  #turnEnded = null;
  #userVoiced = null;
  #modelVoiced = -Infinity;
  #modelWrote = -Infinity;

  /** `listener` has latency(milliseconds), problem(message), dropped(message) and unsent(text, message). */
  constructor({ model, key, voice, instructions }, transcript, listener) {
    this.#model = model;
    this.#transcript = transcript;
    this.#listener = listener;
    const input = { format: FORMAT, transcription: { model: model.id } };
    const audio = { input: model.kind === "speech" ? undefined : input, output: { format: FORMAT, voice } };
    this.#connection = new Connection({ model, key }, { type: "realtime", instructions, audio }, {
      receive: (event) => this.#receive(event),
      dropped: (problem) => {
        for (const id of this.#typed.keys()) this.#giveBack(id);
        listener.dropped(problem);
      },
    });
  }

  /** "connecting", "speaking", "hearing", "thinking", "idle"; or "over", once a dropped call has played all it got. */
  get state() {
    if (this.dropped) return this.#speaker.backlog ? "speaking" : "over";
    if (!this.#connection.started) return "connecting";
    if (this.#continuous) return performance.now() - this.#modelVoiced < BREATH_MS ? "speaking" : "idle";
    if (this.#speaker.backlog) return "speaking";
    if (this.#hearing) return "hearing";
    if (this.#reply && !this.#reply.dropped) return this.#reply.seconds ? "speaking" : "thinking";
    return this.#asked || performance.now() < this.#expectedUntil ? "thinking" : "idle";
  }

  get dropped() {
    return this.#connection.closed;
  }

  get outputLevel() {
    return this.#speaker.level;
  }

  /** A frame model's one response lasts the whole call, and holds its silences too. */
  get #continuous() {
    return this.#model.kind === "frame";
  }

  /** A speech model's reply has no words but the user's. */
  get #reads() {
    return this.#model.kind === "speech";
  }

  sendAudio(samples) {
    if (level(samples) > VOICED) this.#userVoiced = performance.now();
    this.#send("input_audio_buffer.append", { audio: encode(samples) });
  }

  /** `url` is a data URL. The picture joins the model's next second of audio, or its next written turn. */
  sendPicture(url) {
    this.#send("conversation.item.create", {
      item: { type: "message", role: "user", content: [{ type: "input_image", image_url: url }] },
    });
  }

  /** The reply is asked for once the server has taken the text. Without it, the model would answer something else. */
  sendText(text, picture) {
    this.interrupt();
    if (picture) this.sendPicture(picture);
    const id = `typed_${++this.#requests}`;
    const message = this.#transcript.add("user");
    message.append(text);
    message.pending = true;
    this.#typed.set(id, { text, message });
    this.#asked = { id, message };
    this.#send("conversation.item.create", {
      event_id: id,
      item: { id, type: "message", role: "user", content: [{ type: "input_text", text }] },
    });
    this.#turnEnded = performance.now();
  }

  interrupt(cause = "Interrupted") {
    if (this.#asked || this.#expectedUntil || this.#reply?.dropped === false) this.#send("response.cancel");
    if (this.#reads) this.#asked?.message.cut(cause, 0, 0, false);
    this.#asked = null;
    this.#expectedUntil = 0;
    this.#stopPlaying(cause);
  }

  /** To be called often. A call is not idle while its reply is being played. */
  tick() {
    if (this.#speaker.backlog) this.#connection.keepAlive();
  }

  doubt() {
    this.#connection.doubt();
  }

  close() {
    const cause = this.dropped ? "Cut off" : "Ended";
    this.#connection.close();
    this.interrupt(cause);
    for (const { message } of this.#typed.values()) message.remark("Not sent");
    this.#speaker.close();
    this.#transcript.divide();
  }

  #send(type, fields) {
    this.#connection.send(type, fields);
  }

  #receive(event) {
    switch (event.type) {
      case "conversation.item.added":
        if (this.#typed.has(event.item.id)) this.#request(event.item.id);
        break;
      case "input_audio_buffer.speech_started":
        this.#hearing = true;
        this.#expectedUntil = 0;
        this.#stopPlaying("Interrupted"); // the server cancels the response itself
        break;
      case "input_audio_buffer.speech_stopped":
        this.#hearing = false;
        this.#turnEnded = performance.now();
        if (this.#reply?.dropped !== false) this.#expectedUntil = this.#turnEnded + THOUGHT_MS;
        break;
      case "input_audio_buffer.committed":
        if (this.#model.transcribes) this.#turn(event.item_id);
        break;
      case "conversation.item.input_audio_transcription.delta":
        this.#turn(event.item_id).append(event.delta);
        break;
      case "conversation.item.input_audio_transcription.completed":
        this.#turn(event.item_id).replace(event.transcript);
        if (!event.transcript.trim()) this.#expectedUntil = 0; // a noise gets no answer
        break;
      case "response.created":
        this.#open(event.response.metadata?.request);
        break;
      case "response.output_audio.delta":
        if (this.#reply?.dropped === false) this.#play(event.item_id, decode(event.delta));
        break;
      case "response.output_audio_transcript.delta":
      case "response.output_text.delta":
        if (this.#reply?.dropped === false) this.#write(event.delta);
        break;
      case "response.done":
        this.#finish(event.response);
        break;
      case "error":
        this.#fail(event.error);
        break;
    }
  }

  #turn(item) {
    if (!this.#turns.has(item)) this.#turns.set(item, this.#transcript.add("user"));
    return this.#turns.get(item);
  }

  #request(id) {
    this.#typed.get(id).message.pending = false;
    this.#typed.delete(id);
    if (this.#asked && this.#asked.id !== id) return; // a later message will ask
    this.#send("response.create", { response: { metadata: { request: id } } });
    if (!this.#asked) this.#send("response.cancel"); // or the text would wait, and join the next
  }

  #giveBack(id) {
    const { text, message } = this.#typed.get(id);
    this.#typed.delete(id);
    if (this.#asked?.id === id) this.#asked = null;
    this.#listener.unsent(text, message);
  }

  #open(request) {
    const dropped = request !== undefined && request !== this.#asked?.id; // interrupted before it began
    const message = this.#reads && !dropped ? this.#asked?.message : null;
    this.#reply = { item: null, message, seconds: 0, dropped, whole: false };
    if (dropped) return;
    if (request !== undefined) this.#asked = null;
    this.#hearing = false;
    this.#expectedUntil = 0;
  }

  #write(text) {
    const now = performance.now();
    if (!this.#reply.message || (this.#continuous && now - this.#modelWrote > PARAGRAPH_MS)) {
      this.#reply.message = this.#transcript.add("assistant");
    }
    this.#modelWrote = now;
    this.#reply.message.append(text, this.#reply.seconds);
  }

  #play(item, samples) {
    if (!samples.length) return;
    if (!this.#continuous) {
      if (!this.#reply.seconds) this.#reportLatency();
    } else if (level(samples) > VOICED) {
      if (this.state !== "speaking") this.#reportLatency();
      this.#modelVoiced = performance.now();
    } else if (this.#speaker.backlog > MOST_BACKLOG_SECONDS) {
      return;
    }
    this.#reply.item = item;
    this.#reply.seconds += samples.length / RATE;
    this.#speaker.play(samples, this.#reply);
  }

  /** A duplex model announces no end of turn, so there it is the last sound of the user's voice. */
  #reportLatency() {
    const since = this.#turnEnded ?? this.#userVoiced;
    if (since !== null) this.#listener.latency(performance.now() - since);
    this.#turnEnded = this.#userVoiced = null;
  }

  /** Marks what was not heard, and tells the server, so that the model remembers no more than the rest. */
  #stopPlaying(cause) {
    const speaking = performance.now() - this.#modelVoiced < BREATH_MS;
    const lost = this.#speaker.stop();
    if (this.#continuous && !speaking) return;
    if (this.#reply && !this.#reply.dropped) {
      this.#reply.dropped = !this.#continuous; // more of it may be on its way
      if (!lost.has(this.#reply)) lost.set(this.#reply, 0);
    }
    for (const [{ item, message, seconds, whole }, unplayed] of lost) {
      const played = Math.max(0, seconds - unplayed);
      message?.cut(cause, played, seconds, whole);
      if (!item || this.#continuous) continue;
      this.#send("conversation.item.truncate", { item_id: item, content_index: 0, audio_end_ms: Math.floor(1000 * played) });
    }
  }

  #finish({ status, status_details: details }) {
    const reply = this.#reply;
    this.#reply = null;
    if (status === "failed") this.#listener.problem(explain(details?.error?.code ?? "server_error"));
    if (!reply || reply.dropped) return;
    reply.whole = status === "completed";
    if (status === "incomplete") reply.message?.remark("Stopped at the length limit");
    else if (!reply.whole && !this.#continuous) reply.message?.cut("Cut off", reply.seconds, reply.seconds, false);
  }

  #fail({ code, event_id: id }) {
    if (code === "response_cancel_not_active") return; // the reply ended while the cancel was on its way
    if (this.#typed.has(id)) this.#giveBack(id);
    else if (!this.#typed.has(this.#asked?.id)) this.#asked = null;
    this.#expectedUntil = 0;
    this.#listener.problem(explain(code));
  }
}
