// Controls the welcome, trial and pause screens. Untrusted text is inserted only as text, never as HTML.
import {playVideo, stopVideo} from "./player.js";

const $ = id => document.getElementById(id);
const study = await (await fetch("/study")).json(), isPairs = study.mode === "pairs";
const choices = isPairs
  ? [{choice: 0, hint: "←", keys: ["ArrowLeft", "1"]}, {choice: 1, hint: "→", keys: ["ArrowRight", "2"]}]
  : ["Bad", "Poor", "Fair", "Good", "Excellent"].map((label, index) => ({choice: index + 1, label, hint: `${index + 1}`, keys: [`${index + 1}`]}));
// `playbackStats` is null until playback completes. `generation` increments per screen, to discard stale responses.
let name, state, playbackStats = null, generation = 0;

function showScreen(screen, errorMessage = "") {
  stopVideo();
  setPlaybackStats(null);
  for (const id of ["welcome", "paused", "trial"]) $(id).hidden = id !== screen;
  $("scaled").textContent = "";
  $("error").textContent = errorMessage;
  $("error").hidden = !errorMessage;
  return ++generation;
}

function setPlaybackStats(stats) {
  playbackStats = stats;
  for (const {button} of choices) button.disabled = !stats;
}

async function sendRequest(path, body) {
  const postOptions = {method: "POST", headers: {"Content-Type": "application/json"}, body: JSON.stringify(body)};
  const response = await fetch(path, body && postOptions);
  if (!response.ok) throw new Error(response.status);
  return body ? response.json() : response.blob();
}

function showPauseScreen(errorMessage) {
  showScreen("paused", errorMessage);
  $("pause-title").textContent = state.trial ? "Paused" : "Thank you";
  $("summary").textContent = `${name} has answered ${state.done} of ${study.total}.`;
  $("resume").hidden = !state.trial;
  if (state.trial) $("resume").focus();
}

async function registerRater(isResuming) {
  const requestGeneration = ++generation;
  let response;
  try {
    response = await sendRequest("/raters", {name});
  } catch {
    return showScreen(isResuming ? "paused" : "welcome", "The study cannot be reached. Try again, or tell its organiser.");
  }
  if (requestGeneration !== generation) return;
  state = response;
  // If the name already has votes, display their count first, so that a name collision is noticed before voting.
  if (state.done && !isResuming) showPauseScreen();
  else startNextTrial();
}

async function startNextTrial() {
  if (!state.trial) return showPauseScreen();
  const requestGeneration = showScreen("trial");
  $("progress").textContent = `Video ${state.done + 1} of ${study.total}.`;
  $("status").textContent = "Loading…";
  try {
    // Download the whole file before playback, because a buffering stall would resemble a freeze artefact.
    const blob = await sendRequest(`/raters/${state.rater}/${state.done}`);
    if (requestGeneration !== generation) return;
    if (document.hidden) return showPauseScreen();
    $("status").textContent = "Watch to the end.";
    playVideo(blob, state.trial, isPairs ? 2 : 1, {onEnded: handleEnded, onLayout: handleLayout, onError: handlePlaybackError});
  } catch {
    if (requestGeneration === generation) showPauseScreen("The video did not load. Continue to try again.");
  }
}

function handleEnded(stats) {
  setPlaybackStats(stats);
  $("status").textContent = "Choose your answer.";
}

function handlePlaybackError() {
  showPauseScreen("This browser cannot play the video. Try a current Chrome, Edge, Firefox or Safari.");
}

function handleLayout(scale, stacked) {
  const percent = Math.floor(scale * 100);
  $("scaled").textContent = scale < 1 ? `Shrunk to ${percent}%, which hides detail. Use full screen or a larger screen.` : "";
  if (!isPairs) return;
  const sides = stacked ? [["Top", "↑", "ArrowUp"], ["Bottom", "↓", "ArrowDown"]] : [["Left", "←", "ArrowLeft"], ["Right", "→", "ArrowRight"]];
  sides.forEach(([label, hint, key], side) => renderChoiceButton(Object.assign(choices[side], {label, hint, keys: [key, `${side + 1}`]})));
}

function renderChoiceButton({button, label = "…", hint}) {
  button.replaceChildren(label, Object.assign(document.createElement("kbd"), {textContent: hint}));
}

async function submitVote(choice) {
  if (!playbackStats) return;
  const payload = {choice, ...playbackStats}, {rater, done} = state, requestGeneration = showScreen("trial");
  $("status").textContent = "Saving…";
  try {
    const response = await sendRequest(`/raters/${rater}/${done}`, payload);
    if (state.rater !== rater || state.done !== done) return;
    state = response;
    if (requestGeneration === generation) startNextTrial();
    else if ($("welcome").hidden) showPauseScreen();
  } catch {
    if (requestGeneration === generation) showPauseScreen("That answer was not confirmed. Continue, and the video comes again if it is needed.");
  }
}

for (const option of choices) {
  option.button = $("choices").appendChild(document.createElement("button"));
  option.button.onclick = () => submitVote(option.choice);
  renderChoiceButton(option);
}
$("question").textContent = study.question;
$("task").textContent = `${isPairs ? "Pairs of videos" : "Videos"} to watch: ${study.total}. The question: ${study.question}`;
$("welcome").onsubmit = event => {
  event.preventDefault();
  name = $("name").value.trim();
  registerRater(false);
};
$("resume").onclick = () => registerRater(true);
$("pause").onclick = () => showPauseScreen();
$("leave").onclick = () => {
  showScreen("welcome");
  $("name").value = "";
  $("name").focus();
};
addEventListener("keydown", event => {
  if ($("trial").hidden || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape") return showPauseScreen();
  const pressed = choices.find(({keys}) => keys.includes(event.key));
  if (pressed) submitVote(pressed.choice);
});
// Pause when the tab is hidden, so that background playback does not count as viewed.
document.addEventListener("visibilitychange", () => document.hidden && !$("trial").hidden && showPauseScreen());
setPlaybackStats(null);
$("start").disabled = false;
