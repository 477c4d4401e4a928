// The fleet and rounds views: budgets, errors and model versions, and enrolment.
import { $, ago, api, attempt, element, say, setText } from "./shared/common.js";
import { shape } from "./shared/map.js";

const ROUNDS_LISTED = 30;
const number = (value) => value?.toLocaleString("en") ?? "";
let versionsShown = "";

function table(headings, rows, empty) {
  if (!rows.length) return element("p", { className: "soft" }, empty);
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, line("th", headings), ...rows.map((cells) => line("td", cells)));
}

function chart(points, empty) {
  if (!points.length) return element("p", { className: "soft" }, empty);
  const svg = shape(null, "svg", { class: "chart", viewBox: "0 0 480 170", role: "img", "aria-label": `From ${points[0][1]} to ${points.at(-1)[1]}` });
  const first = points[0][0], last = points.at(-1)[0], top = Math.max(...points.map((point) => point[1])) || 1;
  const at = ([round, value]) => [48 + (420 * (round - first)) / (last - first || 1), 145 - (135 * value) / top];
  for (const value of [0, top / 2, top]) {
    const y = at([first, value])[1];
    shape(svg, "line", { x1: 48, x2: 468, y1: y, y2: y });
    shape(svg, "text", { x: 42, y: y + 4, "text-anchor": "end" }, value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 2 }));
  }
  shape(svg, "text", { x: 48, y: 163 }, `Round ${first}`);
  shape(svg, "text", { x: 468, y: 163, "text-anchor": "end" }, `Round ${last}`);
  shape(svg, "polyline", { points: points.map(at).join(" ") });
  shape(svg, "circle", { cx: at(points.at(-1))[0], cy: at(points.at(-1))[1], r: 3.5 });
  return svg;
}

function budget({ used_bits: used, budget_bits: most }) {
  return most ? element("span", {}, element("progress", { value: used, max: most }), `${number(used)} of ${number(most)}`) : "";
}

export function setStatus(status) {
  const { devices, history } = status;
  $("fleet-table").replaceChildren(table(
    ["Device", "Last seen", "Model", "Round", "Bits against budget", "Refusals", "Certificate ends"],
    devices.map((d) => [d.id + (d.revoked ? " (revoked)" : ""), ago(d.last_seen_s), number(d.model_version), number(d.round), budget(d), number(d.refusals), d.certificate_expires ?? ""]),
    "No device has been enrolled or heard from yet."));
  $("enrol").hidden = !(status.may_change && status.may_enrol);

  const again = status.rolled_back_to ? `, which is version ${status.rolled_back_to} again` : "";
  setText($("model"), `Version ${status.model_version}${again}. Hash ${status.model_digest.slice(0, 16)}.`);
  $("remarks").replaceChildren(...status.remarks.map((remark) => element("li", {}, remark)));
  const earlier = status.versions_kept.filter((version) => version < status.model_version).reverse();
  if (versionsShown !== (versionsShown = String(earlier))) {
    const chosen = +$("versions").value;
    $("versions").replaceChildren(...earlier.map((version) => new Option(`Version ${version}`, version, false, version === chosen)));
  }
  $("versions").disabled = $("rollback").disabled = !earlier.length;
  const measured = history.filter((round) => round.held_out_error_m !== null);
  $("error-chart").replaceChildren(chart(measured.map((round) => [round.round, +round.held_out_error_m.toFixed(2)]), "No round has measured it."));
  $("bits-chart").replaceChildren(chart(history.map((round) => [round.round, round.uplink_bits]), "There has been no round yet."));
  $("rounds-table").replaceChildren(table(
    ["Round", "Outcome", "Version", "Updates", "Error", "Bits up", "Bits down, against budget", "APs"],
    history.slice(-ROUNDS_LISTED).reverse().map((round) => [
      number(round.round), round.outcome + (round.reason ? `: ${round.reason}` : ""), number(round.model_version), `${round.updates} of ${round.invited}`,
      round.held_out_error_m === null ? "" : `${round.held_out_error_m.toFixed(2)} m`, number(round.uplink_bits),
      budget({ used_bits: round.downlink_bits, budget_bits: round.downlink_budget_bits }), number(round.aps)]),
    "Rounds start when a device has a survey, or finds that APs have changed."));
}

async function goBack(path, body, question) {
  if (!confirm(question)) return;
  const done = await api(path, body, { timeoutS: 90 });
  say(`Version ${done.restored} is published again, as version ${done.model_version}.`);
  dispatchEvent(new Event("changed"));
}

$("rollback").onclick = attempt(() => goBack("rollback", { version: +$("versions").value }, `Publish version ${$("versions").value} again on every device?`));
$("relearn").onclick = attempt(() => goBack("relearn", {}, "Go back to an earlier model, and learn the devices' surveys again?"));
$("enrol").onsubmit = attempt(async () => {
  const name = $("enrol-name").value.trim(), file = await api("enrol", { name, publish_fixes: $("enrol-publish").checked });
  element("a", { href: URL.createObjectURL(new Blob([JSON.stringify(file)])), download: `${name}.fedloc` }).click();
  $("enrol-name").value = "";
  say(`${name} is enrolled. Its file is in your downloads.`);
  dispatchEvent(new Event("changed"));
});
