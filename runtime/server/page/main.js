// Connects the page's controls to a call.

import { Call } from "./call.js";
import { Camera } from "./camera.js";
import { Levels } from "./levels.js";
import { Microphone } from "./microphone.js";
import { SENDABLE_KEY, describeModel, health } from "./server.js";
import { Transcript } from "./transcript.js";

const TICK_MS = 60;
const POLL_MS = 1000;
const STATES = {
  warming: "Warming up",
  unreachable: "No answer from the server",
  locked: "Locked",
  ready: "Ready",
  connecting: "Connecting",
  listening: "Listening",
  muted: "Muted",
  hearing: "Hearing you",
  thinking: "Thinking",
  speaking: "Speaking",
};
const WELCOMES = {
  turn: ["Say something.", "Press Talk and speak, or type below. To interrupt a reply, just talk over it."],
  frame: ["Say something.", "Press Talk. This model listens while it speaks, and decides for itself when to answer."],
  speech: ["Type something.", "This model reads your text aloud."],
};

const $ = (id) => document.getElementById(id);
const transcript = new Transcript($("transcript"), $("scroller"));
const levels = new Levels($("levels"));
let call = null;
let microphone = null;
let camera = null;

/** A screen reader repeats a live region at every write, changed or not. */
function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function showState(state) {
  document.body.dataset.state = state;
  write($("status"), STATES[state]);
}

function showProblem(message) {
  write($("problem"), message.charAt(0).toUpperCase() + message.slice(1));
}

/** Disabling the focused button would strand someone who uses the keyboard. */
function enable(button, enabled) {
  if (!enabled && document.activeElement === button) ($("talk").hidden ? $("text") : $("talk")).focus();
  button.disabled = !enabled;
}

function render() {
  const live = microphone?.muted === false;
  const resting = live ? "listening" : microphone ? "muted" : "ready";
  const state = call && call.state !== "idle" ? call.state : resting;
  showState(state);
  write($("talk").lastElementChild, live ? "Mute" : microphone ? "Unmute" : "Talk");
  $("talk").classList.toggle("live", live);
  enable($("interrupt"), state === "speaking" || state === "thinking");
  enable($("end"), call !== null);
  $("camera").setAttribute("aria-pressed", camera !== null);
  $("input-level").value = microphone?.level ?? 0;
  $("output-level").value = call?.outputLevel ?? 0;
}

function tick() {
  if (!call) return;
  render();
  levels.push($("input-level").value, $("output-level").value);
}

function startCall(server) {
  const settings = { voice: $("voice").value || undefined, instructions: $("instructions").value.trim() || undefined };
  call ??= new Call({ ...server, ...settings }, transcript, {
    latency: (milliseconds) => write($("latency"), `${Math.round(milliseconds).toLocaleString("en")} ms`),
    problem: showProblem,
    dropped: endCall,
  });
}

function endCall(problem = "") {
  call?.close();
  microphone?.close();
  camera?.close();
  call = microphone = camera = null;
  showProblem(problem);
  render();
}

async function talk(server) {
  showProblem("");
  if (microphone) {
    microphone.muted = !microphone.muted;
    return;
  }
  try {
    microphone = await Microphone.open(
      (samples) => call?.sendAudio(samples),
      () => endCall("The microphone was disconnected."),
    );
    startCall(server);
  } catch (error) {
    showProblem(error.message);
  }
}

function closeCamera(problem = "") {
  camera?.close();
  camera = null;
  showProblem(problem);
  render();
}

async function toggleCamera() {
  if (camera) return closeCamera();
  showProblem("");
  try {
    const send = () => microphone && call?.sendPicture(camera.frame); // without audio, a picture goes with each text
    camera = await Camera.open($("view"), send, () => closeCamera("The camera was disconnected."));
  } catch (error) {
    showProblem(error.message);
  }
  render();
}

function sendText(server) {
  const text = $("text").value.trim();
  if (!text) return;
  showProblem("");
  startCall(server);
  call.sendText(text, microphone ? null : camera?.frame);
  $("text").value = "";
}

async function askForKey(problem) {
  showState("locked");
  write($("key-problem"), problem);
  $("unlock").showModal();
  $("key").select();
  await new Promise((resolve) => ($("unlock").onclose = resolve));
  const key = $("key").value.trim();
  if (SENDABLE_KEY.test(key)) return key;
  return askForKey("A browser can send only a key made of letters, digits and !#$%&'*+-.^_`|~");
}

async function findServer() {
  for (let state; (state = await health()) !== "ready"; ) {
    showState(state);
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
  for (let key = ""; ; key = await askForKey(key && "The server refused that key.")) {
    const model = await describeModel(key);
    if (model) return { model, key };
  }
}

function layOut({ id, kind, voices, takes, generated, sees }) {
  document.title = `${id} · antiphon`;
  $("model").textContent = id;
  [$("welcome").firstElementChild.textContent, $("welcome").lastElementChild.textContent] = WELCOMES[kind];
  $("model").hidden = $("welcome").hidden = false;
  $("untrained").hidden = !generated;
  $("talk").hidden = $("input-meter").hidden = kind === "speech";
  $("composer").hidden = $("interrupt").hidden = kind === "frame"; // it yields to a voice, and to nothing else
  $("camera").hidden = !sees;
  $("voice").append(...voices.map((name) => new Option(name, name)));
  $("voice-field").hidden = !takes.includes("voice") || !voices.length;
  $("instructions-field").hidden = !takes.includes("instructions");
  $("open-settings").hidden = $("voice-field").hidden && $("instructions-field").hidden;
  $("talk").disabled = $("text").disabled = $("send").disabled = false;
}

function listen(server) {
  let pressing = null; // a second press during the browser's permission prompt must not open a second microphone
  $("talk").onclick = () => (pressing ??= talk(server).finally(() => (pressing = null)));
  $("camera").onclick = () => (pressing ??= toggleCamera().finally(() => (pressing = null)));
  $("interrupt").onclick = () => call?.interrupt();
  $("end").onclick = () => endCall();
  $("open-settings").onclick = () => $("settings").showModal();
  $("composer").onsubmit = (event) => {
    event.preventDefault();
    sendText(server);
  };
  document.onkeydown = ({ key }) => {
    if (key === "Escape" && !$("settings").open && !$("interrupt").hidden) $("interrupt").click();
  };
  setInterval(tick, TICK_MS);
}

try {
  const server = await findServer();
  layOut(server.model);
  listen(server);
  render();
} catch (error) {
  showState("unreachable");
  showProblem(`The server did not say which model it has: ${error.message}. Reload to try again.`);
}
