// Connects the page's controls to a call.

import { Call } from "./call.js";
import { Camera } from "./camera.js";
import { Levels } from "./levels.js";
import { Microphone } from "./microphone.js";
import { OUTAGES } from "./problems.js";
import { Transcript } from "./transcript.js";
import { keyDialog } from "./unlock.js";
import { $, layOut, restFocus, settings, show, write } from "./view.js";
import { Watch } from "./watch.js";

const TICK_MS = 60;

const transcript = new Transcript($("transcript"), $("scroller"));
const levels = new Levels($("levels"));
const server = new Watch();
const askForKey = keyDialog(server);
let shownModel = null;
let call = null;
let microphone = null;
let camera = null;
let problem = "";

function render() {
  const connected = call?.dropped === false;
  const resting = microphone ? (microphone.muted ? "muted" : "listening") : connected ? "ready" : server.state;
  show({
    state: call && !["idle", "over"].includes(call.state) ? call.state : resting,
    problem: (!connected && OUTAGES[server.state]) || problem,
    open: connected || server.state === "ready",
    call,
    microphone,
    camera,
  });
}

function report(message) {
  problem = message;
  render();
}

function tick() {
  if (!call) return;
  call.tick();
  if (call.state === "over") closeCall();
  render();
  levels.push($("input-level").value, $("output-level").value);
}

function followServer() {
  if (server.gone) call?.doubt();
  if (server.model !== shownModel) layOut(server.model);
  if (camera && !server.model.sees) closeCamera();
  if (server.model !== shownModel || server.state === "warming") problem = ""; // it was about the server before
  shownModel = server.model;
  render();
  askForKey();
}

function startCall() {
  if (call?.dropped) closeCall();
  call ??= new Call({ model: server.model, key: server.key, ...settings() }, transcript, {
    latency: (milliseconds) => write($("latency"), `${Math.round(milliseconds).toLocaleString("en")} ms`),
    problem: report,
    unsent: takeBack,
    dropped(message) {
      closeDevices(); // the call itself stays until it has played what it got
      report(message);
      server.lookNow();
    },
  });
}

function closeCall() {
  call?.close();
  call = null;
}

function closeDevices() {
  microphone?.close();
  camera?.close();
  microphone = camera = null;
}

function endCall(message = "") {
  closeCall();
  closeDevices();
  report(message);
}

async function talk() {
  report("");
  if (microphone) {
    microphone.muted = !microphone.muted;
    return;
  }
  try {
    microphone = await Microphone.open(
      (samples) => call?.sendAudio(samples),
      () => endCall("The microphone was disconnected. Connect it, then press Talk again."),
    );
    startCall();
  } catch (error) {
    report(error.message);
  }
}

function closeCamera(message = "") {
  camera?.close();
  camera = null;
  report(message);
}

async function toggleCamera() {
  if (camera) return closeCamera();
  try {
    const send = () => microphone && call?.sendPicture(camera.frame); // without audio, a picture goes with each text
    const lost = () => closeCamera("The camera was disconnected. Connect it, then press Camera again.");
    camera = await Camera.open($("view"), send, lost);
    report("");
  } catch (error) {
    report(error.message);
  }
}

function sendText() {
  const text = $("text").value.trim();
  if (!text) return;
  startCall();
  call.sendText(text, microphone ? null : camera?.frame);
  $("text").value = "";
  transcript.follow();
  report("");
}

/** Text that the server did not take goes back to the box, unless the user has typed more there. */
function takeBack(text, message) {
  if ($("text").value) return message.remark("Not sent");
  $("text").value = text;
  message.node.remove();
}

/** A second press during the browser's permission prompt must not open a second device. */
function oneAtATime(press) {
  let pressing = null;
  return () => (pressing ??= press().finally(() => (pressing = null)));
}

$("talk").onclick = oneAtATime(talk);
$("camera").onclick = oneAtATime(toggleCamera);
$("interrupt").onclick = () => {
  call?.interrupt();
  restFocus();
};
$("end").onclick = () => endCall();
$("open-settings").onclick = () => $("settings").showModal();
$("composer").onsubmit = (event) => {
  event.preventDefault();
  sendText();
  if (document.activeElement === $("send")) restFocus();
};
document.onkeydown = ({ key }) => {
  if (key === "Escape" && !$("settings").open && !$("interrupt").hidden && !$("interrupt").disabled) call?.interrupt();
};
setInterval(tick, TICK_MS);
server.run(followServer);
