// The map view: where each device is or was, the coverage, and the alerts.
import { $, ago, api, attempt, count, element, say, setText } from "./shared/common.js";
import { isOn, key, levelsOf, listLevels, placeOf } from "./shared/floors.js";
import { FloorMap } from "./shared/map.js";
import { GapStrip, splitAtGaps } from "./gaps.js";

const OFF_AFTER_S = 60, TRAIL_S = 120, TRAIL_FIXES = 24, MOST_LISTED = 100, MOST_NAMED = 60, MOST_ALERTS = 50;
const NO_HISTORY = { fixes: [], gaps: [] };
let levels = [], fixes = [], trail = [], areas = [], areaM = 0;
let nowS = 0, shownS = 0, atS = null, chosen = null, coverage = false, alertsShown = "", request = 0, opened = false, sliding = false;
const map = new FloorMap($("live-map"), paint, tapped), rows = new Map();
const gapStrip = new GapStrip($("time"));
const byName = new Intl.Collator("en", { numeric: true }).compare;
const level = () => levels[$("level").selectedIndex];
const plain = (text) => String(text ?? "").toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");
const placed = (fix) => fix.last_known ?? fix;
const ageS = (fix) => shownS - fix.timestamp;
const isHere = (fix) => fix.x !== null && isOn(level(), fix.building, fix.floor);
const matching = (sought = plain($("search").value)) => fixes.filter((fix) => !sought || [fix.device, placed(fix).room].some((text) => plain(text).includes(sought)));
const onMap = () => matching().map(placed).filter(isHere);

export async function setWorld(world) {
  levels = await levelsOf(world);
  areaM = 3 * world.cell_m;
  listLevels($("level"), levels);
  map.show(level());
}

export async function setStatus(status) {
  if (coverage) areas = await api("coverage");
  const messages = status.alerts.map((alert) => alert.message);
  if (alertsShown === (alertsShown = JSON.stringify(messages))) return;
  $("alerts").replaceChildren(...messages.slice(0, MOST_ALERTS).map((message) => element("li", { className: "alert" }, message)));
  if (messages.length > MOST_ALERTS) $("alerts").append(element("li", { className: "soft" }, `And ${count(messages.length - MOST_ALERTS, "other")}.`));
  if (!messages.length) $("alerts").append(element("li", { className: "calm" }, "Nothing. All is well."));
}

export async function refresh() {
  const mine = ++request, askedS = atS, found = await api(atS === null ? "where" : `where?at=${atS}`), untilS = askedS ?? found.now;
  const known = found.fixes.some((fix) => fix.device === chosen);
  const past = known ? await api(`history/${chosen}?from=${untilS - TRAIL_S}&to=${untilS}`).catch(() => NO_HISTORY) : NO_HISTORY;
  if (mine !== request) return; // the slider has moved on
  [fixes, nowS, shownS, trail] = [found.fixes, found.now, untilS, splitAtGaps(past.fixes.slice(-TRAIL_FIXES), past.gaps)];
  gapStrip.update(chosen, nowS, Number($("span").value));
  const followed = fixes.find((fix) => fix.device === chosen) ?? (!opened && !onMap().length && fixes[0]);
  opened ||= fixes.length > 0;
  if (followed && !map.held) show(placed(followed));
  render();
}

function show(fix) {
  const there = fix.status === "ok" && levels.find((each) => isOn(each, fix.building, fix.floor));
  if (there && there !== level()) {
    $("level").value = key(there);
    map.show(there);
  }
  if (isHere(fix)) map.reveal([fix.x, fix.y]);
}

function paint(pen) {
  for (const area of coverage ? areas.filter(isHere) : []) {
    const corners = [[-1, -1], [1, -1], [1, 1], [-1, 1]].map(([i, j]) => [area.x + (i * areaM) / 2, area.y + (j * areaM) / 2]);
    pen.line(`area ${area.state === "surveyed" && area.learned > area.surveyed ? "learned" : area.state}`, corners, "polygon");
  }
  for (const segment of trail) pen.line("trail", segment.filter(isHere).map((fix) => [fix.x, fix.y]));
  const shown = onMap(), few = shown.filter((fix) => map.sees([fix.x, fix.y])).length <= MOST_NAMED;
  const kind = (fix) => (ageS(fix) > OFF_AFTER_S ? " off" : "") + (fix.device === chosen ? " chosen" : "");
  const detailed = shown.filter((fix) => (few && map.sees([fix.x, fix.y], 0.6)) || fix.device === chosen);
  for (const fix of detailed) pen.circle(`radius${kind(fix)}`, [fix.x, fix.y], fix.radius_m);
  for (const each of few ? [] : [" off", ""]) pen.dots(`crowd${each}`, shown.filter((fix) => kind(fix) === each).map((fix) => [fix.x, fix.y]), 3.5);
  for (const fix of detailed) pen.dot(`fix${kind(fix)}`, [fix.x, fix.y], 7);
  paintNames(pen, detailed.sort((a, b) => (b.device === chosen) - (a.device === chosen)));
}

/** Each goes above its dot, or else below. One that would cover another is left out. */
function paintNames(pen, named) {
  const taken = [];
  for (const fix of named) {
    const text = fix.device + (ageS(fix) > OFF_AFTER_S ? ` · ${ago(ageS(fix))}` : "");
    const [x, y, half] = [fix.x / map.mPerPx, fix.y / map.mPerPx, 4 * text.length];
    const rise = [17, -18].find((px) => taken.every((other) => Math.abs(other.x - x) > other.half + half || Math.abs(other.y - y - px) > 14));
    if (!rise) continue;
    taken.push({ x, y: y + rise, half });
    pen.label("name", [fix.x, fix.y], text, 13, rise);
  }
}

function describe(fix) {
  const last = fix.last_known ? `; last known: ${placeOf(fix.last_known, levels)}, ${ago(ageS(fix.last_known))}` : "";
  return `${placeOf(fix, levels)} · ${ago(ageS(fix))}${last}`;
}

/** Rows are kept from one refresh to the next, so that the keyboard's focus stays. */
function row(fix) {
  if (!rows.has(fix.device)) {
    const text = element("span", { className: "grow" }, element("b", {}, fix.device), element("span", { className: "soft" }));
    rows.set(fix.device, element("li", {}, element("button", { onclick: () => choose(fix.device === chosen ? null : fix.device) }, text)));
  }
  const item = rows.get(fix.device);
  setText(item.querySelector(".soft"), describe(fix));
  Object.assign(item.firstChild, { className: ageS(fix) > OFF_AFTER_S || fix.status !== "ok" ? "off" : "", ariaCurrent: fix.device === chosen });
  return item;
}

function render() {
  const found = matching().sort((a, b) => byName(a.device, b.device));
  const items = found.slice(0, MOST_LISTED).map(row), list = $("devices");
  if (items.length !== list.children.length || items.some((item, n) => item !== list.children[n])) list.replaceChildren(...items);
  const empty = fixes.length ? "No device matches." : atS !== null ? "No device had been located by then."
    : "No device has published a fix yet. Enrol one with “Show it on the map”, and survey the site.";
  setText($("devices-note"), !found.length ? empty : found.length > MOST_LISTED ? `And ${count(found.length - MOST_LISTED, "other")}. Search to narrow them down.` : "");
  const fix = fixes.find((each) => each.device === chosen);
  $("chosen").hidden = !fix;
  if (fix) {
    setText($("chosen-name"), chosen);
    const { x, y, radius_m: radiusM } = placed(fix);
    setText($("chosen-detail"), describe(fix) + (x === null ? "" : `. Within ${Math.round(radiusM)} m of x ${x.toFixed(1)}, y ${y.toFixed(1)}.`) + (fix.reason ? ` Now ${fix.reason}.` : "") + (ageS(fix) > OFF_AFTER_S ? " The history has a gap since then." : ""));
    $("csv").href = `api/history/${chosen}?format=csv`;
  }
  map.repaint();
}

function choose(device) {
  const fix = fixes.find((each) => each.device === device);
  [chosen, trail] = [device, []];
  if (fix) {
    show(placed(fix));
    $("live-map").scrollIntoView({ block: "nearest" }); // on a phone, the list is below it
  }
  render();
}

function tapped([x, y]) {
  const apartM = (fix) => Math.hypot(fix.x - x, fix.y - y), nearest = onMap().sort((a, b) => apartM(a) - apartM(b))[0];
  const area = coverage && areas.find((each) => isHere(each) && Math.max(Math.abs(each.x - x), Math.abs(each.y - y)) <= areaM / 2);
  const device = nearest && apartM(nearest) < 20 * map.mPerPx ? nearest.device : null;
  if (area && !device) say(`Of the signal here, ${["surveyed", "learned", "missing"].map((kind) => `${Math.round(100 * area[kind])}% is ${kind}`).join(", ")}.`);
  choose(device);
}

const slide = attempt(async () => {
  atS = $("time").value === "0" ? null : nowS + ($("time").value / 1000) * $("span").value;
  $("live").ariaPressed = atS === null;
  const options = $("span").value > 3600 ? { dateStyle: "short", timeStyle: "short" } : { timeStyle: "medium" };
  $("clock").textContent = $("time").ariaValueText = atS === null ? "Now" : new Date(1000 * atS).toLocaleString([], options);
  map.release();
  if (sliding) return; // one request at a time, and the next poll catches up
  sliding = true;
  await refresh().finally(() => { sliding = false; });
});
$("time").oninput = $("span").onchange = slide;
$("live").onclick = () => { $("time").value = 0; slide(); };
$("level").onchange = () => { opened = true; choose(null); map.show(level()); };
$("search").oninput = render;
$("find").onsubmit = attempt(() => choose((matching().find((fix) => fix.device === $("search").value.trim()) ?? matching().find((fix) => plain(fix.device) === plain($("search").value)) ?? matching()[0])?.device ?? null));
$("show-coverage").onclick = attempt(async () => {
  areas = await api("coverage");
  $("show-coverage").ariaPressed = coverage = !coverage;
  $("legend").hidden = !coverage;
  if (coverage && !areas.some(isHere)) say("No place on this floor has been surveyed with coordinates.");
  map.repaint();
});
$("erase").onclick = attempt(async () => {
  if (!confirm(`Erase everywhere that ${chosen} has been? This cannot be undone.`)) return;
  const { erased, warnings } = await api(`history/${chosen}`, undefined, { method: "DELETE", timeoutS: 120 });
  say([`Erased ${erased.toLocaleString("en")} of its fixes.`, ...warnings].join(" "), warnings.length > 0);
  choose(null);
});
