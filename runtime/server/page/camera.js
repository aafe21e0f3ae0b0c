const FRAME_MS = 1000; // the model takes a picture with each second of audio
const LONG_SIDE = 640; // pixels: it sees no more than that
const QUALITY = 0.8;
const CAUSES = {
  NotAllowedError: "The camera was refused. Allow it in this site's settings, then press Camera again.",
  NotFoundError: "No camera was found. Connect one, then press Camera again.",
  NotReadableError: "The camera could not be started. Close any other program that uses it, then press Camera again.",
};

export class Camera {
  #video;
  #canvas = document.createElement("canvas");
  #timer;

  /** Shows the camera in `video`, and calls `onFrame` every second and `onLost` if the device goes. */
  static async open(video, onFrame, onLost) {
    if (!isSecureContext) {
      throw new Error("Browsers allow the camera only over HTTPS or on localhost. Open this page at such an address.");
    }
    const camera = new Camera();
    camera.#video = video;
    try {
      video.srcObject = await navigator.mediaDevices.getUserMedia({ video: { width: LONG_SIDE } });
      video.srcObject.getVideoTracks()[0].onended = onLost;
      video.hidden = false;
      await video.play();
    } catch (error) {
      camera.close();
      throw new Error(CAUSES[error.name] ?? `The camera failed (${error.message}). Check it, then press Camera again.`, { cause: error });
    }
    camera.#timer = setInterval(onFrame, FRAME_MS);
    return camera;
  }

  /** What it sees now, as the data URL of a JPEG. */
  get frame() {
    const { videoWidth: width, videoHeight: height } = this.#video;
    const scale = Math.min(1, LONG_SIDE / Math.max(width, height));
    Object.assign(this.#canvas, { width: Math.round(width * scale), height: Math.round(height * scale) });
    this.#canvas.getContext("2d").drawImage(this.#video, 0, 0, this.#canvas.width, this.#canvas.height);
    return this.#canvas.toDataURL("image/jpeg", QUALITY);
  }

  close() {
    clearInterval(this.#timer);
    for (const track of this.#video.srcObject?.getTracks() ?? []) track.stop();
    this.#video.srcObject = null;
    this.#video.hidden = true;
  }
}
