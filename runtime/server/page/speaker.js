import { RATE, level } from "./pcm.js";

const LEAD_SECONDS = 0.08; // of slack against jitter, whenever playback starts from silence

/** Plays chunks back to back. It uses no worklet, so it also works on an insecure origin. */
export class Speaker {
  #context = new AudioContext({ sampleRate: RATE });
  #analyser = new AnalyserNode(this.#context, { fftSize: 1024 });
  #window = new Float32Array(this.#analyser.fftSize);
  #chunks = new Set();
  #endFrame = 0; // whole frames, so that chunks join without a click

  constructor() {
    this.#analyser.connect(this.#context.destination);
  }

  /** Seconds that are still to be played. */
  get backlog() {
    return Math.max(0, this.#endFrame / RATE - this.#context.currentTime);
  }

  get level() {
    this.#analyser.getFloatTimeDomainData(this.#window);
    return level(this.#window);
  }

  play(samples, owner) {
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    const startFrame = this.backlog ? this.#endFrame : Math.ceil((this.#context.currentTime + LEAD_SECONDS) * RATE);
    this.#endFrame = startFrame + samples.length;
    const chunk = { source, owner, end: this.#endFrame / RATE };
    this.#chunks.add(chunk);
    source.onended = () => this.#chunks.delete(chunk);
    source.connect(this.#analyser);
    source.start(startFrame / RATE);
  }

  /** Falls silent. Returns a map from each owner that lost audio to the seconds lost. */
  stop() {
    const lost = new Map();
    for (const { source, owner, end } of this.#chunks) {
      source.stop();
      const seconds = Math.min(source.buffer.duration, end - this.#context.currentTime);
      if (seconds > 0) lost.set(owner, (lost.get(owner) ?? 0) + seconds);
    }
    this.#chunks.clear();
    this.#endFrame = 0;
    return lost;
  }

  close() {
    this.#context.close();
  }
}
