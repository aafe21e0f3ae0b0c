const PITCH = 4; // pixels from one bar to the next
const BAR = 2.5;
const KEPT = 256; // bars, which is more than the widest canvas shows
const SIDES = [
  ["input", "--user", -1],
  ["output", "--assistant", 1],
];

/** The last seconds of the call: the user's level above a line, and the model's below it. */
export class Levels {
  #canvas;
  #bars = [];

  constructor(canvas) {
    this.#canvas = canvas;
    new ResizeObserver(() => this.#fit()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#draw());
  }

  push(input, output) {
    this.#bars = [{ input, output }, ...this.#bars.slice(0, KEPT)];
    this.#draw();
  }

  #fit() {
    this.#canvas.width = this.#canvas.clientWidth * devicePixelRatio;
    this.#canvas.height = this.#canvas.clientHeight * devicePixelRatio;
    this.#draw();
  }

  #draw() {
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    if (!width) return; // it is hidden
    const pen = this.#canvas.getContext("2d");
    const style = getComputedStyle(this.#canvas);
    const middle = height / 2;
    pen.setTransform(this.#canvas.width / width, 0, 0, this.#canvas.height / height, 0, 0);
    pen.clearRect(0, 0, width, height);
    pen.fillStyle = style.getPropertyValue("--line");
    pen.fillRect(0, middle - 0.5, width, 1);
    pen.lineWidth = BAR;
    pen.lineCap = "round";
    for (const [side, colour, direction] of SIDES) {
      pen.strokeStyle = style.getPropertyValue(colour);
      pen.beginPath();
      this.#bars.forEach((bar, age) => {
        // Squaring flattens a room's noise, which a scale in decibels would draw tall.
        const length = Math.min(1, 1.4 * bar[side] ** 2) * (middle - PITCH - BAR);
        if (length < 1) return;
        const x = width - BAR - age * PITCH;
        pen.moveTo(x, middle + direction * PITCH);
        pen.lineTo(x, middle + direction * (PITCH + length));
      });
      pen.stroke();
    }
  }
}
