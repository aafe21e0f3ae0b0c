// Audio as the Realtime protocol carries it: mono, 16-bit little-endian, in base64.

export const RATE = 24000;

export function encode(samples) {
  const view = new DataView(new ArrayBuffer(2 * samples.length));
  samples.forEach((sample, i) => view.setInt16(2 * i, Math.round(32767 * Math.max(-1, Math.min(1, sample))), true));
  return btoa(String.fromCharCode(...new Uint8Array(view.buffer)));
}

export function decode(text) {
  const view = new DataView(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer);
  return Float32Array.from({ length: view.byteLength >> 1 }, (_, i) => view.getInt16(2 * i, true) / 32768);
}

/** From 0 at -60 dBFS to 1 at full scale. */
export function level(samples) {
  const power = samples.reduce((sum, sample) => sum + sample * sample, 0) / samples.length;
  return Math.max(0, Math.min(1, 1 + Math.log10(power) / 6));
}

/** The level above which a sound is taken for a voice: -39 dBFS. */
export const VOICED = 0.35;
