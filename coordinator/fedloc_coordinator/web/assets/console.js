// Keeps the views up to date, and switches between them.
import { $, api, count, poll, setText } from "./shared/common.js";
import * as editor from "./editor.js";
import * as fleet from "./fleet.js";
import * as live from "./live.js";

const VIEWS = ["map", "fleet", "rounds", "site"], STATUS_EVERY_MS = 2000;
let status = null, statusAt = -Infinity, siteKey = null, reading = null, statusTrouble = "";

function showView() {
  const view = VIEWS.find((name) => location.hash === `#${name}`) ?? "map";
  for (const name of VIEWS) $(`${name}-view`).hidden = name !== view;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
}

async function showAlerts(currentStatus) {
  $("badge").hidden = !currentStatus.alerts.length;
  setText($("badge"), count(currentStatus.alerts.length, "alert"));
  await live.setStatus(currentStatus);
}

/** The console runs in the coordinator's process, so only the page can report that it hangs. */
async function fetchStatus() {
  try {
    return await api("status", undefined, { timeoutS: 15 });
  } catch (error) {
    const message = "The coordinator is not responding, so this page is out of date. Run 'coordinator status' on the server.";
    if (status && !error.status) await showAlerts({ ...status, alerts: [{ kind: "coordinator_hung", message }] });
    throw error;
  }
}

async function refreshStatus() {
  status = await fetchStatus();
  const wanted = `${status.site_edition} ${status.history.at(-1)?.places}`;
  if (wanted !== siteKey) {
    const world = await api("site", undefined, { timeoutS: 60 });
    setText($("site-name"), world.site.name || status.site_id);
    await editor.setWorld(structuredClone(world));
    await live.setWorld(world);
    siteKey = wanted;
  }
  setText($("summary"), `Model ${status.model_version} · round ${status.round}, ${status.activity}${status.may_change ? "" : " · read-only"}`);
  for (const control of document.querySelectorAll(".changes")) control.hidden = !status.may_change;
  await showAlerts(status);
  fleet.setStatus(status);
}

addEventListener("hashchange", showView);
addEventListener("changed", () => { statusAt = -Infinity; });
showView();
poll(async () => {
  // A large fleet's status takes a while to read, and fixes do not wait for it.
  if (!reading && performance.now() - statusAt > STATUS_EVERY_MS) {
    statusAt = performance.now();
    reading = refreshStatus().then(() => "", (error) => error.message).then((text) => { [reading, statusTrouble] = [null, text]; });
  }
  if (siteKey === null) await reading;
  if (siteKey !== null && !$("map-view").hidden) await live.refresh();
  return statusTrouble;
}, 0.5);
