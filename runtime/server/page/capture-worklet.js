// Turns the microphone's samples into blocks at the protocol's rate. It resamples here because
// some browsers will not connect a microphone to a context that runs at another rate than the device.

const BLOCK_SECONDS = 0.04;
const REACH = 32; // input samples on each side of the filter's centre

class Capture extends AudioWorkletProcessor {
  constructor({ processorOptions: { rate } }) {
    super();
    this.step = sampleRate / rate;
    this.cutoff = 0.9 * Math.min(1, 1 / this.step); // as a share of the input's Nyquist frequency
    this.held = new Array(REACH).fill(0);
    this.position = REACH; // of the next output sample, in `held`
    this.block = new Float32Array(rate * BLOCK_SECONDS);
    this.filled = 0;
  }

  process([[samples]]) {
    if (samples) this.held.push(...samples);
    for (; this.position + REACH < this.held.length; this.position += this.step) {
      this.block[this.filled++] = this.interpolate();
      if (this.filled === this.block.length) {
        this.port.postMessage(this.block);
        this.filled = 0;
      }
    }
    const spent = Math.floor(this.position) - REACH;
    this.held.splice(0, spent);
    this.position -= spent;
    return true;
  }

  /** A sinc under a Hann window. */
  interpolate() {
    const centre = Math.floor(this.position);
    let sum = 0;
    for (let i = centre - REACH + 1; i <= centre + REACH; i++) {
      const angle = Math.PI * (i - this.position);
      const sinc = angle ? Math.sin(this.cutoff * angle) / angle : this.cutoff;
      sum += this.held[i] * sinc * (0.5 + 0.5 * Math.cos(angle / REACH));
    }
    return sum;
  }
}

registerProcessor("capture", Capture);
