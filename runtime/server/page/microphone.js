import { RATE, level } from "./pcm.js";

const CAUSES = {
  NotAllowedError: "The microphone was refused. Allow it in this site's settings, then press Talk again.",
  NotFoundError: "No microphone was found. Connect one, then press Talk again.",
  NotReadableError: "The microphone could not be started. Close any other program that uses it, then press Talk again.",
};

export class Microphone {
  level = 0;
  #track;
  #context;

  /** Gives blocks of samples to `onBlock`, and calls `onLost` if the device goes. An error's message is for the user. */
  static async open(onBlock, onLost) {
    if (!isSecureContext) {
      throw new Error("Browsers allow the microphone only over HTTPS or on localhost. Open this page at such an address.");
    }
    const microphone = new Microphone();
    try {
      await microphone.#start(onBlock, onLost);
    } catch (error) {
      microphone.close();
      throw new Error(CAUSES[error.name] ?? `The microphone failed (${error.message}). Check it, then press Talk again.`, { cause: error });
    }
    return microphone;
  }

  async #start(onBlock, onLost) {
    this.#context = new AudioContext();
    await this.#context.audioWorklet.addModule(new URL("capture-worklet.js", import.meta.url));
    const capture = new AudioWorkletNode(this.#context, "capture", {
      channelCount: 1,
      channelCountMode: "explicit",
      processorOptions: { rate: RATE },
    });
    capture.port.onmessage = ({ data }) => {
      this.level = level(data);
      onBlock(data);
    };
    // Without echo cancellation, a model on loudspeakers would interrupt itself.
    const stream = await navigator.mediaDevices.getUserMedia({ audio: { channelCount: 1, echoCancellation: true } });
    [this.#track] = stream.getAudioTracks();
    this.#track.onended = onLost;
    this.#context.createMediaStreamSource(stream).connect(capture).connect(this.#context.destination);
  }

  /** A muted microphone gives silence, which ends the user's turn and keeps a frame model's clock going. */
  get muted() {
    return !this.#track.enabled;
  }

  set muted(muted) {
    this.#track.enabled = !muted;
  }

  close() {
    this.#track?.stop();
    this.#context?.close();
  }
}
