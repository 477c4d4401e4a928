// The site view: floors, their plans and scale, and rooms. Nothing changes until it is saved.
import { $, api, attempt, element, say, setText } from "./shared/common.js";
import { isOn, key, listLevels, measure, title } from "./shared/floors.js";
import { FloorMap } from "./shared/map.js";
import { areCollinear, isSelfIntersecting } from "./polygon.js";

const MOST_PLAN_BYTES = 9e6, FIRST_WIDTH_M = 50, CLOSING_TAP_PX = 12;
const FLOOR_INPUT_IDS = { floor: "floor-label", building: "floor-building", name: "floor-name" };
let saved = null, world = null, dirty = false, tool = null, points = [], floorIndex = 0;
const map = new FloorMap($("edit-map"), paint, tapped);
const floor = () => world.site.floors[floorIndex];
const places = (level) => world.places.filter(([building, , , label]) => isOn(level, building, label || level.floor)).map((place) => place.slice(1, 3));
const round = (value) => +value.toFixed(2);
const unscaled = new WeakSet();
/** Maps an edited floor to its index and content in the revision that the edit is based on. */
const baselines = new WeakMap();
const savedFloor = () => baselines.get(floor())?.level;
const isBlank = (text) => !/[^\p{Z}\p{C}]/u.test(text);
const getToolText = () => $("tool-value").value.trim();
/** Whether the active tool has input that "Done" has not applied yet. */
const hasDraft = () => tool !== null && (points.length >= tool.least || getToolText() !== "");
const hasUnsavedChanges = () => dirty || hasDraft();

/** Rooms stay on the plan that they were drawn on. Those from before it had one are in true metres. */
function movePlan(move) {
  const before = savedFloor(), fixed = before && !before.plan ? before.rooms.map((room) => String(room.polygon)) : [];
  if (before?.plan && places(floor()).length && !confirm("This floor has been surveyed, and its surveys keep their coordinates. Move the plan under them anyway?")) return false;
  for (const room of floor().rooms) if (!fixed.includes(String(room.polygon))) room.polygon = room.polygon.map((corner) => corner.map(move).map(round));
  map.moved = false;
  return true;
}

const TOOLS = {
  scale: {
    label: "Distance in metres", least: 2, most: 2,
    hint: "Tap two points of the plan, and give the distance between them.",
    apply(text) {
      const metres = Number(text.replace(",", ".").replace(/m$/i, "")), { plan } = floor();
      const factor = metres / Math.hypot(points[0][0] - points[1][0], points[0][1] - points[1][1]);
      if (!(factor > 0 && factor < Infinity)) throw new Error("Give the distance in metres, between two different points.");
      if (!movePlan((value, axis) => plan.origin[axis] + (value - plan.origin[axis]) * factor)) return;
      plan.width_m = round(plan.width_m * factor);
      unscaled.delete(plan);
    },
  },
  align: {
    label: "x, y in metres", least: 1, most: 1,
    hint: "To fit surveys that you already have, tap a point and give its coordinates.",
    apply(text) {
      const given = text.split(/\s*[,;]\s*|\s+/).map(parseFloat), { plan } = floor();
      if (given.length !== 2 || !given.every(Number.isFinite)) throw new Error("Give x and y, such as 12.5, 8.");
      const move = (value, axis) => value + given[axis] - points[0][axis];
      if (movePlan(move)) plan.origin = plan.origin.map(move).map(round);
    },
  },
  draw: {
    label: "Room name", least: 2, most: 1000,
    hint: "Tap the room's corners, or two opposite ones for a rectangle. Then name it.",
    apply(name) {
      if (isBlank(name)) throw new Error("Give the room a name.");
      const polygon = removeClosingCorner(outline());
      if (areCollinear(polygon) || String(polygon[0]) === String(polygon[1])) throw new Error("Those corners enclose nothing. Tap another.");
      if (isSelfIntersecting(polygon)) throw new Error("The outline crosses itself. Press Undo, and tap the corners in order along the walls.");
      floor().rooms.push({ name, polygon });
    },
  },
};

function outline() {
  const [[x0, y0], [x1, y1]] = points;
  return points.length > 2 ? points : [[x0, y0], [x1, y0], [x1, y1], [x0, y1]];
}

/** Omit a last corner that only repeats the first, if it would make the outline intersect itself. */
function removeClosingCorner(polygon) {
  const [[firstX, firstY], [lastX, lastY]] = [polygon[0], polygon.at(-1)];
  const isNearFirst = Math.hypot(lastX - firstX, lastY - firstY) <= CLOSING_TAP_PX * map.mPerPx;
  return points.length > 3 && isNearFirst && isSelfIntersecting(polygon) ? polygon.slice(0, -1) : polygon;
}

function applyTool() {
  if (points.length < tool.least) throw new Error(tool.hint);
  tool.apply(getToolText());
  dirty = true;
  use(tool === TOOLS.draw ? "draw" : null);
}

/** Apply the active tool's draft, if any. Throws if it is incomplete or invalid, and retains it. */
function applyDraft() {
  try {
    if (hasDraft()) applyTool();
  } catch (error) {
    $("tool").scrollIntoView({ block: "nearest" });
    throw new Error(`${error.message} Or press Cancel.`, { cause: error });
  }
}

function validateLabel(level) {
  const isUnchanged = baselines.get(level)?.level.floor === level.floor;
  if (isBlank(level.floor) && !isUnchanged) throw new Error("Give the floor a label, such as 2 or B1.");
  const isDuplicate = world.site.floors.some((other) => other !== level && key(other).toLowerCase() === key(level).toLowerCase());
  if (isDuplicate) throw new Error(`There is such a floor already: ${title({ ...level, name: "" })}.`);
}

function recordBaselines() {
  for (const [index, level] of world.site.floors.entries()) baselines.set(level, { index, level: structuredClone(level) });
}

function renderFloorList() {
  listLevels($("edit-level"), world.site.floors);
  $("edit-level").selectedIndex = floorIndex; // keys are not unique while a label is being edited
}

function selectFloor(index) {
  floorIndex = Math.max(Math.min(index, world.site.floors.length - 1), 0);
  renderFloorList();
  for (const [field, id] of Object.entries(FLOOR_INPUT_IDS)) $(id).value = floor()?.[field] ?? "";
  use(null);
}

/** Unsaved work is not overwritten. Saving it then says that the file has changed. */
export async function setWorld(latest) {
  await Promise.all(latest.site.floors.filter((level) => level.plan).map((level) => measure(level.plan)));
  saved = latest;
  $("site-trouble").hidden = !latest.trouble;
  setText($("site-trouble"), latest.trouble);
  if (latest.edition === world?.edition) world.places = latest.places;
  else if (!dirty && !tool) discard();
}

function discard() {
  [world, dirty] = [structuredClone(saved), false];
  $("edit-name").value = world.site.name;
  recordBaselines();
  selectFloor(floorIndex);
  $("editor").disabled = false;
}

function changed() {
  dirty = true;
  render();
}

function use(name) {
  [tool, points] = [TOOLS[name] ?? null, []];
  Object.assign($("tool-value"), { value: "", placeholder: tool?.label ?? "", ariaLabel: tool?.label ?? "" });
  render();
  if (tool) $("edit-map").scrollIntoView({ block: "nearest" }); // on a phone, the buttons are below it
}

function paint(pen) {
  for (const place of floor()?.plan ? places(floor()) : []) pen.dot("place", place, 2.5);
  const closed = tool === TOOLS.draw && points.length > 1;
  pen.line("path", closed ? outline() : points, closed ? "polygon" : "polyline");
  for (const point of points) pen.dot("pin", point, 5);
}

function tapped(point) {
  if (!tool || String(point) === String(points.at(-1))) return;
  points = [...points, point].slice(-tool.most);
  renderButtons();
  map.repaint();
}

function undoPoint() {
  points = points.slice(0, -1);
  renderButtons();
  map.repaint();
}

function hint(level) {
  if (!level) return "Add a floor to begin.";
  if (unscaled.has(level.plan)) return "Set this plan's scale.";
  if (level.plan) return `The plan is ${level.plan.width_m} m wide.${dirty ? " Devices get your changes when you save." : ""}`;
  return "Upload this floor's plan, as a PNG, JPEG or SVG.";
}

function roomRow(room) {
  const oninput = (event) => { room.name = event.target.value.trim(); dirty = true; renderButtons(); };
  const onclick = () => { floor().rooms.splice(floor().rooms.indexOf(room), 1); changed(); };
  return element("li", { className: "row" }, element("input", { className: "grow", value: room.name, ariaLabel: "Room name", oninput }),
    element("button", { onclick, ariaLabel: `Remove ${room.name}` }, "Remove"));
}

function renderButtons() {
  $("save").disabled = $("discard").disabled = !hasUnsavedChanges();
  $("tool-done").disabled = !tool || points.length < tool.least;
  $("tool-undo").disabled = !points.length;
}

function render() {
  const level = floor();
  $("floor-tools").hidden = !level;
  $("relabel-note").hidden = !level || !savedFloor() || key(savedFloor()) === key(level) || !places(savedFloor()).length;
  $("scale").disabled = $("align").disabled = $("remove-plan").disabled = !level?.plan;
  for (const id of ["tool-value", "tool-undo", "tool-done", "tool-cancel"]) $(id).hidden = !tool;
  for (const [name, each] of Object.entries(TOOLS)) $(name).ariaPressed = tool === each;
  renderButtons();
  setText($("tool-hint"), tool?.hint ?? hint(level));
  $("rooms").replaceChildren(...(level?.rooms ?? []).map(roomRow));
  map.show(level ? { ...level, places: places(level) } : { floor: null, rooms: [] });
}

$("edit-level").onchange = attempt(() => {
  const index = $("edit-level").selectedIndex;
  $("edit-level").selectedIndex = floorIndex; // an invalid draft stays on its floor
  applyDraft();
  selectFloor(index);
});
for (const name of Object.keys(TOOLS)) {
  $(name).onclick = attempt(() => {
    applyDraft();
    use(name);
  });
}
$("tool").onsubmit = attempt(applyTool);
$("tool-value").oninput = renderButtons;
$("tool-undo").onclick = undoPoint;
$("tool-cancel").onclick = () => use(null);
$("edit-map").addEventListener("keydown", (event) => {
  const isUndoShortcut = event.key === "z" && (event.ctrlKey || event.metaKey);
  if (tool && (isUndoShortcut || event.key === "Backspace")) undoPoint();
});
for (const [field, id] of Object.entries(FLOOR_INPUT_IDS)) {
  $(id).oninput = () => {
    floor()[field] = $(id).value.trim();
    renderFloorList();
    changed();
  };
}
$("edit-name").oninput = () => { world.site.name = $("edit-name").value; changed(); };
$("add-floor").onsubmit = attempt(() => {
  const [label, building, name] = ["new-floor", "new-building", "new-name"].map((id) => $(id).value.trim());
  const level = { floor: label, building, name, rooms: [], plan: null };
  validateLabel(level);
  applyDraft();
  world.site.floors.push(level);
  $("add-floor").reset();
  dirty = true;
  selectFloor(world.site.floors.length - 1);
});
$("remove-floor").onclick = () => {
  if (!confirm(`Remove ${title(floor())}, with its plan and rooms? Its surveys stay.`)) return;
  world.site.floors.splice(floorIndex, 1);
  dirty = true;
  selectFloor(0);
};
$("remove-plan").onclick = attempt(() => {
  if (tool === TOOLS.draw) applyDraft();
  floor().plan = null;
  dirty = true;
  use(null);
});
$("plan").onchange = attempt(async () => {
  const file = $("plan").files[0], level = floor(), old = level.plan;
  if (!file) return;
  if (file.size > MOST_PLAN_BYTES) throw new Error("That image is over 9 MB. Scale it down.");
  const image = await new Promise((done) => Object.assign(new FileReader(), { onload: (event) => done(event.target.result) }).readAsDataURL(file));
  const plan = { image, width_m: old?.width_m ?? FIRST_WIDTH_M, origin: old?.origin ?? [0, 0] };
  $("plan").value = "";
  if (!(await measure(plan))) throw new Error("That is not a PNG, JPEG or SVG image.");
  if (tool === TOOLS.draw) applyDraft();
  [level.plan, dirty, map.moved] = [plan, true, false];
  if (!old || unscaled.has(old)) unscaled.add(plan);
  use(unscaled.has(plan) ? "scale" : null);
});
$("discard").onclick = attempt(discard);
$("save").onclick = attempt(async () => {
  applyDraft();
  world.site.floors.forEach(validateLabel);
  const unready = world.site.floors.find((level) => unscaled.has(level.plan));
  if (unready) throw new Error(`Set the scale of ${title(unready)} first.`);
  const floors = world.site.floors.map(({ plan, ...level }) => ({ ...level, plan: plan && { image: plan.image, width_m: plan.width_m, origin: plan.origin } }));
  const previousIndexes = world.site.floors.map((level) => baselines.get(level)?.index ?? null);
  const body = { site: { name: world.site.name, floors }, edition: world.edition, previous_indexes: previousIndexes };
  use(null);
  $("editor").disabled = true; // an edit during the request would be marked as saved
  try {
    world.edition = (await api("site", body, { method: "PUT", timeoutS: 120 })).edition;
  } finally {
    $("editor").disabled = false;
  }
  [saved, dirty] = [structuredClone(world), false];
  recordBaselines();
  render();
  say("Saved. The devices are getting it.");
  dispatchEvent(new Event("changed"));
});
addEventListener("beforeunload", (event) => hasUnsavedChanges() && event.preventDefault());
