// Periods without a fix: breaks in a device's trail, and marks under the time slider.
import { api, element } from "./shared/common.js";

const REFRESH_INTERVAL_S = 10;
const STRIP_WIDTH_PX = 1000;
const GAP_COLOR = "#c92a2a";

/** Splits `fixes`, oldest first, into segments that contain none of `gaps` and no unknown fix. */
export function splitAtGaps(fixes, gaps) {
  const gapStartsS = new Set(gaps.map((gap) => gap.from));
  const segments = [[]];
  for (const fix of fixes) {
    segments.at(-1).push(fix);
    if (gapStartsS.has(fix.timestamp) || fix.status !== "ok") segments.push([]);
  }
  return segments.filter((segment) => segment.length > 0);
}

/** A strip under `slider` that marks the gaps of one device. */
export class GapStrip {
  #canvas = element("canvas", { id: "gaps", width: STRIP_WIDTH_PX, height: 1, role: "img" });
  #request = null;

  constructor(slider) {
    const column = element("div", { className: "grow" });
    slider.replaceWith(column);
    column.append(slider, this.#canvas);
    Object.assign(slider.style, { display: "block", width: "100%", margin: "0" });
    Object.assign(this.#canvas.style, { display: "block", width: "100%", height: "4px" });
    this.#draw([], 0, 1);
  }

  /** Shows the gaps of `deviceId`, or none if it is null, in the `spanS` seconds before `nowS`. */
  async update(deviceId, nowS, spanS) {
    const previous = this.#request;
    const isSameQuery = previous?.deviceId === deviceId && previous.spanS === spanS;
    if (isSameQuery && Math.abs(nowS - previous.nowS) < REFRESH_INTERVAL_S) return;
    const request = { deviceId, nowS, spanS };
    this.#request = request;
    if (!isSameQuery) this.#draw([], nowS, spanS);
    if (deviceId === null) return;
    // The page's own poll reports a coordinator that does not respond.
    const response = await api(`gaps/${deviceId}?from=${nowS - spanS}`).catch(() => null);
    if (response && this.#request === request) this.#draw(response.gaps, nowS, spanS);
  }

  #draw(gaps, nowS, spanS) {
    const toPixels = (timeS) => STRIP_WIDTH_PX * Math.max(1 + (timeS - nowS) / spanS, 0);
    const context = this.#canvas.getContext("2d");
    context.clearRect(0, 0, STRIP_WIDTH_PX, 1);
    context.fillStyle = GAP_COLOR;
    for (const gap of gaps) {
      const startPx = toPixels(gap.from);
      context.fillRect(startPx, 0, Math.max(toPixels(gap.to ?? nowS) - startPx, 2), 1);
    }
    this.#canvas.title = `Gaps in the history: ${gaps.length}`;
    this.#canvas.ariaLabel = this.#canvas.title;
    this.#canvas.ariaHidden = gaps.length === 0;
  }
}
