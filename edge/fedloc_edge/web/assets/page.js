import { $, ago, api, attempt, count, element, poll, say, setText, trouble } from "./shared/common.js";
import { isOn, key, levelsOf, listLevels, placeOf } from "./shared/floors.js";
import { FloorMap } from "./shared/map.js";
import { ActionQueue, predictWalk } from "./action_queue.js";
import { DeviceClock, getPhoneTimeS } from "./device_clock.js";
import { setWakeLock } from "./wake_lock.js";

const DOUBLE_TAP_MS = 700;
let levels = [], coverage = [], live = {}, loaded = {}, request = 0;
const draft = JSON.parse(sessionStorage.draft ?? "{}");
// `pinPlan` identifies the plan that `pin` was tapped on. `isPinLost` is set if the surveyor did not remove the pin.
let { pin = null, pinPlan = null, isPinLost = false, walking = false } = draft;
let following = !sessionStorage.floor, pressedAt = -Infinity, isMovingTap = false, rejectionMessage = "";
$("room").value = draft.room ?? "";
const queue = new ActionQueue(handleSettledAction);
const clock = new DeviceClock((mapping) => queue.addAction("clock", mapping));
const getWalk = () => predictWalk(live.recording, queue.actions);
const getPlanId = () => `${key(level())} ${level().planRevision ?? 0}`;
const map = new FloorMap($("map"), paint, attempt(tapped));
const level = () => levels[$("level").selectedIndex];
const surveyed = () => coverage.filter(([building, floor]) => isOn(level(), building, floor)).map((spot) => spot.slice(2, 4));

function paint(pen) {
  const { fix, recording } = live;
  pen.dots("done", surveyed(), 3.5);
  if (fix && fix.x !== null && isOn(level(), fix.building, fix.floor)) {
    pen.circle("radius", [fix.x, fix.y], fix.radius_m);
    pen.dot("fix", [fix.x, fix.y], 7);
  }
  const points = getWalk()?.waypoints.map(({ point }) => point) ?? [recording ? recording.point : pin].filter(Boolean);
  pen.line("path", points);
  for (const point of points) pen.dot("pin", point, 7);
}

function showFloor() {
  // With nothing to go by, a tap would give coordinates that mean nothing.
  const { plan, rooms, places } = level();
  $("map").hidden = !(plan || rooms.length || places.length || surveyed().length);
  $("floors").hidden = $("map").hidden && levels.length === 1;
  walking &&= !$("map").hidden;
  map.show(level(), surveyed());
}

function goTo({ building, floor }) {
  const there = levels.find((each) => isOn(each, building, floor));
  if (there && there !== level()) {
    $("level").value = key(there);
    showFloor();
  }
}

function follow(on) {
  following = on;
  if (on) sessionStorage.removeItem("floor");
  else sessionStorage.floor = $("level").value;
}

/** Labels are for one survey only. */
function clearLabels() {
  setPin(null);
  $("room").value = "";
}

function setPin(point) {
  pin = point;
  pinPlan = getPlanId();
  isPinLost = false;
}

function invalidatePin() {
  isPinLost ||= pin !== null;
  pin = null;
}

async function loadSite() {
  const world = await api("site", undefined, { timeoutS: 60 });
  for (const [index, floor] of world.site.floors.entries()) floor.planRevision = world.plan_revisions[index];
  levels = await levelsOf(world);
  listLevels($("level"), levels, $("level").value || (pin && draft.floor) || sessionStorage.floor);
  if (pinPlan !== getPlanId()) invalidatePin();
}

async function loadSurveys() {
  const data = await api("surveys", undefined, { timeoutS: 30 });
  coverage = data.coverage;
  $("training").hidden = !data.may_train || !data.surveys.length;
  // Rows that have not changed are kept, or a press on one could be lost.
  const listed = JSON.stringify([data.surveys, getScanningSurveyId()]);
  if (listed === loaded.listed) return;
  loaded.listed = listed;
  $("surveys").replaceChildren(...data.surveys.reverse().map(surveyRow));
  if (!data.surveys.length) $("surveys").append(element("li", { className: "soft" }, "None yet."));
}

const getScanningSurveyId = () => (live.recording?.paused ? null : live.recording?.survey);

function surveyRow(survey) {
  const state = survey.id === getScanningSurveyId() ? "recording" : survey.status === "unfinished" && "cut short";
  const facts = [count(survey.scans, "scan"), state, survey.first_model_version && `in model ${survey.first_model_version}`];
  const text = `${survey.name}: ${facts.filter(Boolean).join(", ")}${survey.held ? `, quarantined: ${survey.held}` : ""}`;
  const onclick = attempt(() => confirm(`Remove "${survey.name}"?`) && act("remove", { id: survey.id }));
  return element("li", { className: "row" }, element("span", { className: "grow" }, text), element("button", { onclick, ariaLabel: `Remove ${survey.name}` }, "Remove"));
}

async function refresh() {
  queue.sendActions();
  const sentS = getPhoneTimeS();
  const mine = ++request, now = await api("live", undefined, { timeoutS: 5 }), { fix, recording } = now;
  clock.synchronize(now.clock, sentS);
  if (mine !== request) return live.trouble; // something was pressed meanwhile
  live = now;
  const site = `${now.edition} ${fix?.model_version}`, surveys = JSON.stringify([getScanningSurveyId(), recording?.taken, now.surveys_edition, site]);
  if (site !== loaded.site) await loadSite();
  if (surveys !== loaded.surveys) {
    await loadSurveys();
    showFloor();
  }
  Object.assign(loaded, { site, surveys });
  const currentSurvey = getWalk() ?? recording;
  if (currentSurvey) {
    walking = !currentSurvey.wanted;
    goTo(currentSurvey);
    clearLabels(); // also if the response to the request that started it was lost
    map.hold();
    // Where the model has the floor wrong, following it would put the next point on that floor.
    if (fix?.status === "ok" && !isOn(level(), fix.building, fix.floor)) follow(false);
  } else if (following && !map.held && !pin && !walking && !$("room").value && fix?.status === "ok") {
    goTo(fix);
    if (fix.x !== null) map.reveal([fix.x, fix.y]);
  }
  return now.trouble;
}

function getWalkInstructions(walk) {
  if (isMovingTap) return "Tap the map where your last tap should have been.";
  if (walk.isFinishing) return "Finishing the walk. This phone keeps your taps until the device answers.";
  if (walk.needs_end_tap) return `No position yet for ${count(walk.pending, "scan")}. Tap the map where you were when you pressed Finish.`;
  const tapCount = queue.actions.filter(({ path }) => path === "waypoint").length;
  if (queue.isDelayed && tapCount) return `This phone keeps ${count(tapCount, "tap")} until the device answers. Go on walking and tapping.`;
  return `${count(walk.taken, "scan")} so far. Keep an even pace, and tap the map at each turn and at the end.`;
}

function instructions() {
  const recording = live.recording, walk = getWalk();
  if (walk) return getWalkInstructions(walk);
  if (recording?.wanted) return recording.point ? "Stand still." : `Walk around in ${recording.room}.`;
  if (walking) return "Tap the map where you are, and start walking in a straight line.";
  if (pin) return `You stand at x ${pin[0].toFixed(1)}, y ${pin[1].toFixed(1)}. Tap the mark again to clear it.`;
  if (isPinLost) return "The floor or its plan has changed, so your mark was removed. Tap where you stand.";
  return $("map").hidden ? "Name the room that you are in. Then go on to the next." : "Tap where you stand, or name a room.";
}

function render() {
  const { fix, recording, training } = live;
  if (!levels.length) return;
  const walk = getWalk(), isSurveying = Boolean(walk ?? recording);
  renderRecordingControls(walk);
  setWakeLock(isSurveying && !recording?.paused);
  saveDraft();
  const facts = fix && [fix.reason, fix.radius_m && `±${Math.round(fix.radius_m)} m`, ago(live.age_s), !fix.reason && `model ${fix.model_version}`];
  setText($("where"), fix ? placeOf(fix, levels) : "No fix yet");
  setText($("detail"), facts?.filter(Boolean).join(" · ") ?? (live.has_model ? "Waiting for a scan." : "There is no model yet. Survey first."));
  setText($("spot"), instructions());
  setText($("survey"), walking ? "Finish the walk" : recording ? `${recording.taken} of ${recording.wanted}. Stop` : "Survey here");
  setText($("trained"), training.percent !== null ? `Training: ${training.percent}%` : training.said || "When you have surveyed a few places, train a model on them.");
  $("trained").classList.toggle("bad", training.failed);
  $("train").disabled = training.percent !== null;
  $("survey").disabled = walking && Boolean(!walk || walk.isFinishing || walk.needs_end_tap);
  $("standing").hidden = walking || Boolean(recording?.paused);
  $("spot").hidden = Boolean(recording?.paused && !walk);
  for (const id of ["level", "stand", "walk", "room", "count"]) $(id).disabled = isSurveying;
  for (const [id, pressed] of [["stand", !walking], ["walk", walking], ["follow", following], ["move", isMovingTap]]) $(id).ariaPressed = pressed;
  map.repaint();
}

function renderRecordingControls(walk) {
  const needsEndTap = Boolean(walk?.needs_end_tap && !walk.isFinishing);
  isMovingTap &&= Boolean(walk);
  setText($("notice"), rejectionMessage || live.notice);
  setText($("resume"), needsEndTap ? "Keep walking" : "Continue");
  setText($("discard"), `Discard ${count(walk?.pending ?? 0, "scan")}`);
  $("modes").hidden = $("map").hidden || Boolean(walk);
  $("corrections").hidden = !walk;
  $("undo").disabled = $("move").disabled = Boolean(walk?.isFinishing);
  $("choices").hidden = !(needsEndTap || (live.recording?.paused && !walk));
  $("discard").hidden = !needsEndTap;
}

function saveDraft() {
  sessionStorage.draft = JSON.stringify({ pin, pinPlan, isPinLost, walking, room: $("room").value, floor: $("level").value });
}

function handleSettledAction({ response, rejection }) {
  if (response) {
    request += 1; // a poll that is in flight may predate the action
    live = response;
  } else {
    rejectionMessage ||= `The device rejected a tap or a button press. ${rejection}`;
  }
  render();
}

/** Queues an action on the current walk, stamped with the present time. Without a walk, it starts one. */
function queueWalkAction(path, fields = {}) {
  const id = crypto.randomUUID(), waypoints = getWalk()?.waypoints;
  queue.addAction(path, { id, walk_id: waypoints?.[0].id ?? id, waypoint_id: waypoints?.at(-1).id, timestamp: clock.getTimestamp(), ...fields });
  rejectionMessage = "";
  isMovingTap = false;
  render();
}

async function act(path, body, onDone) {
  await api(path, body, { timeoutS: 30 });
  rejectionMessage = "";
  onDone?.();
  loaded.surveys = null;
  trouble(await refresh().finally(render));
}

function labels(point) {
  const { building, floor, planRevision = 0 } = level();
  return { x: point?.[0], y: point?.[1], building, floor, plan_revision: planRevision };
}

async function tapped(point) {
  if (getWalk()?.isFinishing) return say(instructions(), true);
  if (walking) return queueWalkAction(isMovingTap ? "move" : "waypoint", labels(point));
  if (live.recording) return;
  const onPin = pin && Math.hypot(point[0] - pin[0], point[1] - pin[1]) < 9 * map.mPerPx;
  setPin(onPin ? null : point);
  render();
}

$("form").onsubmit = attempt(async () => {
  if (performance.now() - pressedAt < DOUBLE_TAP_MS) return;
  pressedAt = performance.now();
  if (getWalk()) return queueWalkAction("finish");
  if (live.recording) return act("stop", {});
  if (!pin && !$("room").value.trim()) return say(instructions(), true);
  if (isPinLost && !confirm("Your mark on the map was removed. Survey this room without coordinates?")) return;
  const asked = { ...labels(pin), room: $("room").value, count: +$("count").value };
  await act("survey", asked, clearLabels);
});
$("level").onchange = () => {
  invalidatePin();
  follow(false);
  showFloor();
  render();
};
for (const [id, walks] of [["stand", false], ["walk", true]]) {
  $(id).onclick = () => {
    if (walking !== walks) clearLabels();
    walking = walks;
    render();
  };
}
$("follow").onclick = () => { follow(!following); if (following && live.fix && !isOn(level(), live.fix.building, live.fix.floor)) invalidatePin(); map.release(); render(); };
$("room").oninput = saveDraft;
$("undo").onclick = () => {
  const { waypoints, taken } = getWalk();
  if (waypoints.length > 1 || !taken || confirm(`This is the walk's only tap. Discard the walk and its ${count(taken, "scan")}?`)) queueWalkAction("undo");
};
$("move").onclick = () => { isMovingTap = !isMovingTap; render(); };
$("discard").onclick = () => {
  // The button may appear under a finger that presses Finish twice.
  if (performance.now() - pressedAt >= DOUBLE_TAP_MS) queueWalkAction("finish", { discard: true });
};
$("resume").onclick = attempt(() => act("resume", {}));
$("train").onclick = attempt(() => act("train", {}));
poll(() => refresh().finally(render), 0.7);
