// One conversation, in the OpenAI Realtime protocol.

import { RATE, VOICED, decode, encode, level } from "./pcm.js";
import { dial } from "./server.js";
import { Speaker } from "./speaker.js";

const FORMAT = { type: "audio/pcm", rate: RATE };
const BREATH_MS = 700; // a frame model that is quiet for longer has stopped speaking
const PARAGRAPH_MS = 2000; // and after this long without text, its next words start a new message
const MOST_BACKLOG_SECONDS = 0.3; // beyond this a frame model's silence is skipped, or each stall would add delay for good

export class Call {
  #model;
  #transcript;
  #listener;
  #socket;
  #speaker = new Speaker();
  #unsent = []; // null once the session exists
  #turns = new Map(); // the user's spoken messages, by item id
  #reply = null; // the open response: its item, message, and seconds of audio so far
  #requests = 0;
  #asked = null; // the number of the request whose response is wanted, and has not been opened yet
  #hearing = false;
  #lastError = null;
  // Times, on the clock of performance.now()
  #turnEnded = null;
  #userVoiced = null;
  #modelVoiced = -Infinity;
  #modelWrote = -Infinity;

  /** `listener` has latency(milliseconds), problem(message) and dropped(message). */
  constructor({ model, key, voice, instructions }, transcript, listener) {
    this.#model = model;
    this.#transcript = transcript;
    this.#listener = listener;
    this.#socket = dial(model, key);
    this.#socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    this.#socket.onclose = ({ reason }) => {
      const fallback = this.#unsent ? "The server did not take the call." : "The connection was lost.";
      listener.dropped(this.#lastError ?? (reason || fallback));
    };
    const input = { format: FORMAT, transcription: { model: model.id } };
    const audio = { input: model.kind === "speech" ? undefined : input, output: { format: FORMAT, voice } };
    this.#send("session.update", { session: { type: "realtime", instructions, audio } });
  }

  /** "connecting", "speaking", "hearing", "thinking" or "idle". */
  get state() {
    if (this.#unsent) return "connecting";
    if (this.#continuous) return performance.now() - this.#modelVoiced < BREATH_MS ? "speaking" : "idle";
    if (this.#speaker.backlog) return "speaking";
    if (this.#hearing) return "hearing";
    if (this.#reply && !this.#reply.dropped) return this.#reply.seconds ? "speaking" : "thinking";
    return this.#asked ? "thinking" : "idle";
  }

  get outputLevel() {
    return this.#speaker.level;
  }

  /** A frame model's one response lasts the whole call, and holds its silences too. */
  get #continuous() {
    return this.#model.kind === "frame";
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

  sendText(text, picture) {
    this.interrupt();
    if (picture) this.sendPicture(picture);
    this.#transcript.add("user").append(text);
    this.#send("conversation.item.create", {
      item: { type: "message", role: "user", content: [{ type: "input_text", text }] },
    });
    this.#asked = String(++this.#requests);
    this.#send("response.create", { response: { metadata: { request: this.#asked } } });
    this.#turnEnded = performance.now();
  }

  interrupt() {
    if (this.#asked || (this.#reply && !this.#reply.dropped)) this.#send("response.cancel");
    this.#asked = null;
    this.#stopPlaying();
  }

  close() {
    this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close(1000);
    this.#speaker.close();
    this.#transcript.divide();
  }

  #send(type, fields) {
    const text = JSON.stringify({ type, ...fields });
    if (this.#unsent) this.#unsent.push(text);
    else if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(text);
  }

  #receive(event) {
    this.#lastError = null;
    switch (event.type) {
      case "session.created":
        for (const text of this.#unsent) this.#socket.send(text);
        this.#unsent = null;
        break;
      case "input_audio_buffer.speech_started":
        this.#hearing = true;
        this.#stopPlaying(); // the server cancels the response itself
        break;
      case "input_audio_buffer.speech_stopped":
        this.#hearing = false;
        this.#turnEnded = performance.now();
        break;
      case "input_audio_buffer.committed":
        if (this.#model.transcribes) this.#turn(event.item_id);
        break;
      case "conversation.item.input_audio_transcription.delta":
        this.#turn(event.item_id).append(event.delta);
        break;
      case "conversation.item.input_audio_transcription.completed":
        this.#turn(event.item_id).replace(event.transcript);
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

  #open(request) {
    const dropped = request !== undefined && request !== this.#asked; // interrupted before it began
    this.#reply = { item: null, message: null, seconds: 0, dropped };
    if (dropped) return;
    this.#asked = null;
    this.#hearing = false;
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

  /** Tells the server how much was heard, so that the model remembers no more than that. */
  #stopPlaying() {
    const lost = this.#speaker.stop();
    if (this.#continuous) return;
    if (this.#reply && !this.#reply.dropped) {
      this.#reply.dropped = true; // more of it may be on its way
      if (!lost.has(this.#reply)) lost.set(this.#reply, 0);
    }
    for (const [{ item, message, seconds }, unplayed] of lost) {
      const played = Math.max(0, seconds - unplayed);
      message?.cut(played);
      if (!item) continue;
      this.#send("conversation.item.truncate", { item_id: item, content_index: 0, audio_end_ms: Math.floor(1000 * played) });
    }
  }

  #finish({ status, status_details: details }) {
    if (status === "incomplete") this.#reply?.message?.remark("Stopped at the length limit");
    if (status === "failed") this.#fail(details?.error ?? { message: "The reply failed." });
    this.#reply = null;
  }

  #fail({ code, message }) {
    if (code === "response_cancel_not_active") return; // the reply ended while the cancel was on its way
    this.#asked = null;
    this.#lastError = message;
    this.#listener.problem(message);
  }
}
