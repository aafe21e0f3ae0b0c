// Shows the model's controls, and the state of the server and the call.

const STATES = {
  loading: "Loading",
  warming: "Warming up",
  stopping: "Shutting down",
  failed: "The server has failed",
  full: "The server is full",
  unreachable: "No answer",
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

export const $ = (id) => document.getElementById(id);

/** A screen reader repeats a live region at every write, changed or not. */
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Puts the focus where a typed key can do no harm. On a touch screen, the box would bring up the keyboard. */
export function restFocus() {
  const typing = !$("composer").hidden && !matchMedia("(pointer: coarse)").matches;
  $(typing ? "text" : "scroller").focus();
}

/** Disabling the focused button would strand someone who uses the keyboard. */
function enable(button, enabled) {
  if (!enabled && document.activeElement === button) restFocus();
  button.disabled = !enabled;
}

/** `open` says that there is a call to speak in, or that one can start. */
export function show({ state, problem, open, call, microphone, camera }) {
  const live = microphone?.muted === false;
  document.body.dataset.state = state;
  write($("status"), STATES[state]);
  write($("problem"), problem);
  write($("talk").lastElementChild, live ? "Mute" : microphone ? "Unmute" : "Talk");
  $("talk").classList.toggle("live", live);
  enable($("talk"), open);
  enable($("send"), open);
  enable($("interrupt"), state === "speaking" || state === "thinking");
  enable($("end"), call !== null);
  $("camera").setAttribute("aria-pressed", camera !== null);
  $("input-level").value = microphone?.level ?? 0;
  $("output-level").value = call?.outputLevel ?? 0;
}

export function layOut({ id, kind, voices, takes, generated, sees }) {
  document.title = `${id} · antiphon`;
  $("model").textContent = id;
  [$("welcome").firstElementChild.textContent, $("welcome").lastElementChild.textContent] = WELCOMES[kind];
  $("model").hidden = $("welcome").hidden = false;
  $("untrained").hidden = !generated;
  $("talk").hidden = $("input-meter").hidden = kind === "speech";
  $("composer").hidden = $("interrupt").hidden = kind === "frame"; // it yields to a voice, and to nothing else
  $("camera").hidden = !sees;
  const chosen = $("voice").value;
  $("voice").replaceChildren($("voice").options[0], ...voices.map((name) => new Option(name, name)));
  $("voice").value = voices.includes(chosen) ? chosen : "";
  $("voice-field").hidden = !takes.includes("voice") || !voices.length;
  $("instructions-field").hidden = !takes.includes("instructions");
  $("open-settings").hidden = $("voice-field").hidden && $("instructions-field").hidden;
  $("text").disabled = false;
}

/** What the user has chosen, of the settings that this model takes. */
export function settings() {
  const value = (name) => (!$(`${name}-field`).hidden && $(name).value.trim()) || undefined;
  return { voice: value("voice"), instructions: value("instructions") };
}
