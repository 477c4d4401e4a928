// One floor as a map, which is moved by dragging, pinching, the wheel or the keyboard.
import { element } from "./common.js";

const TAP_PX = 8, BUTTONS_PX = 46, KEY_STEP_PX = 20, CLOSEST_M_PER_PX = 0.005, HELD_MS = 15000;

export function shape(parent, tag, attributes, text) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  if (text) made.textContent = text;
  parent?.append(made);
  return made;
}

/** Draws in the site's metres. Sizes in pixels stay the same at any zoom. */
class Pen {
  constructor(map, group) { Object.assign(this, { map, group }); }
  circle(kind, point, radiusM) {
    const [cx, cy] = this.map.local(point);
    return shape(this.group, "circle", { class: kind, cx, cy, r: radiusM });
  }
  dot(kind, point, radiusPx) { return this.circle(kind, point, radiusPx * this.map.mPerPx); }
  /** Many dots as one element, which is far quicker to draw. */
  dots(kind, points, radiusPx) {
    const d = points.map((point) => `M${this.map.local(point)}h0`).join("");
    return d && shape(this.group, "path", { class: `dots ${kind}`, d, "stroke-width": 2 * radiusPx });
  }
  line(kind, points, tag = "polyline") { return shape(this.group, tag, { class: kind, points: points.map((p) => this.map.local(p)).join(" ") }); }
  label(kind, point, text, sizePx, risePx = 0) {
    const [x, y] = this.map.local(point), scale = this.map.mPerPx;
    return shape(this.group, "text", { class: kind, transform: `translate(${x} ${y}) scale(${scale})`, y: -risePx, "font-size": sizePx }, text);
  }
}

export class FloorMap {
  /** `paint(pen)` draws the page's own marks. `onTap([x, y])` is told of taps, and of Enter. */
  constructor(frame, paint, onTap) {
    Object.assign(this, { paint, onTap, level: null, centre: [0, 0], anchor: [0, 0], sizePx: [0, 0], mPerPx: 1, moved: false, heldAt: -Infinity });
    this.svg = shape(frame, "svg", { tabindex: 0, role: "application", "aria-label": "Map. Arrow keys move it, plus and minus zoom, and Enter marks its centre." });
    [this.ground, this.names, this.marks] = [0, 1, 2].map(() => shape(this.svg, "g", {}));
    const button = (text, ariaLabel, onclick) => element("button", { type: "button", ariaLabel, title: ariaLabel, onclick }, text);
    this.ruler = element("div", { className: "ruler" });
    frame.append(this.ruler, element("div", { className: "aim" }, "+"), element("div", { className: "zoom" },
      button("+", "Zoom in", () => this.zoom(2)), button("−", "Zoom out", () => this.zoom(0.5)), button("Fit", "Show the whole floor", () => this.fit())));
    this.listen();
    for (const type of ["pointerdown", "pointerup", "wheel", "keydown"]) frame.addEventListener(type, () => this.hold(), { passive: true });
    new ResizeObserver(() => (this.moved ? this.redraw() : this.fit())).observe(frame);
  }

  /** For a while after someone has used the map, a page should not move it by itself. */
  hold() { this.heldAt = performance.now(); }
  release() { this.heldAt = -Infinity; }
  get held() { return performance.now() - this.heldAt < HELD_MS; }

  /** SVG is single precision and runs downwards, so the drawing counts from a point of the floor. */
  local([x, y]) { return [x - this.anchor[0], this.anchor[1] - y]; }

  /** The view stays as it is, unless this is another floor. */
  show(level, morePoints = []) {
    const another = !this.level || level.floor !== this.level.floor || level.building !== this.level.building;
    const { plan, rooms, places = [] } = (this.level = level);
    const corners = plan ? [plan.origin, [plan.origin[0] + plan.width_m, plan.origin[1] + plan.width_m * plan.aspect]] : [];
    const drawn = [...corners, ...rooms.flatMap((room) => room.polygon)];
    this.extent = drawn.length ? drawn : [...places, ...morePoints];
    this.anchor = this.extent[0] ?? [0, 0];
    const pen = new Pen(this, this.ground);
    this.ground.replaceChildren();
    if (plan) {
      const [x, y] = this.local([corners[0][0], corners[1][1]]);
      shape(this.ground, "image", { href: plan.image, x, y, width: plan.width_m, height: plan.width_m * plan.aspect, preserveAspectRatio: "none" });
    }
    for (const room of rooms) pen.line("room", room.polygon, "polygon");
    for (const place of drawn.length ? [] : places) pen.circle("place", place, 0.5);
    if (another || !this.moved) this.fit();
    else this.redraw();
  }

  fit() {
    const points = this.extent?.length ? this.extent : [[0, 0], [30, 20]], { width, height } = this.svg.getBoundingClientRect();
    const [[left, right], [bottom, top]] = [0, 1].map((axis) => points.reduce(([low, high], p) => [Math.min(low, p[axis]), Math.max(high, p[axis])], [Infinity, -Infinity]));
    this.mPerPx = this.wholeMPerPx = 1.04 * Math.max((right - left + 1) / (width || 300), (top - bottom + 1) / ((height || 300) - BUTTONS_PX));
    this.centre = [(left + right) / 2, (bottom + top - BUTTONS_PX * this.mPerPx) / 2];
    this.moved = false;
    this.redraw();
  }

  /** The point under `around`, or else the centre, stays where it is. */
  zoom(factor, around = this.centre) {
    const mPerPx = Math.min(Math.max(this.mPerPx / factor, CLOSEST_M_PER_PX), 4 * this.wholeMPerPx), kept = mPerPx / this.mPerPx;
    this.mPerPx = mPerPx;
    this.moveTo(this.centre.map((value, axis) => around[axis] + (value - around[axis]) * kept));
  }

  moveTo(point) {
    Object.assign(this, { centre: point, moved: true });
    this.redraw();
  }

  /** Whether a point is within that share of the view's size from its centre. */
  sees(point, share = 0.5) { return this.sizePx.every((size, axis) => Math.abs(point[axis] - this.centre[axis]) <= share * size * this.mPerPx); }

  /** Brings a point into view, if it is not. */
  reveal(point) { if (this.sizePx[0] && !this.sees(point, 0.49)) this.moveTo(point); }

  redraw() {
    if (!this.level) return;
    const { width, height } = this.svg.getBoundingClientRect(), [x, y] = this.local(this.centre), scale = this.mPerPx;
    this.sizePx = [width, height];
    this.svg.setAttribute("viewBox", `${x - (width * scale) / 2} ${y - (height * scale) / 2} ${width * scale} ${height * scale}`);
    this.names.replaceChildren();
    for (const { name, polygon } of this.level.rooms) {
      const xs = polygon.map((corner) => corner[0]), middle = [0, 1].map((axis) => polygon.reduce((sum, p) => sum + p[axis], 0) / polygon.length);
      if ((Math.max(...xs) - Math.min(...xs)) / scale > 7.5 * name.length) new Pen(this, this.names).label("", middle, name, 12);
    }
    const power = 10 ** Math.floor(Math.log10(100 * scale)), rulerM = power * [5, 2, 1].find((n) => n * power <= 100 * scale);
    this.ruler.textContent = `${+rulerM.toPrecision(1)} m`;
    this.ruler.style.width = `${rulerM / scale}px`;
    this.repaint();
  }

  repaint() {
    this.marks.replaceChildren();
    if (this.level) this.paint(new Pen(this, this.marks));
  }

  pointAt({ clientX, clientY }) {
    const box = this.svg.getBoundingClientRect();
    return [this.centre[0] + (clientX - box.left - box.width / 2) * this.mPerPx, this.centre[1] - (clientY - box.top - box.height / 2) * this.mPerPx];
  }

  listen() {
    const svg = this.svg, fingers = new Map(), apart = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
    const tap = (point) => this.onTap(point.map((value) => +value.toFixed(2)));
    const pan = (dxPx, dyPx) => this.moveTo([this.centre[0] - dxPx * this.mPerPx, this.centre[1] + dyPx * this.mPerPx]);
    let down = null; // where a tap began, until it turns into a drag
    svg.onpointerdown = (event) => {
      if (event.button) return;
      svg.setPointerCapture(event.pointerId);
      fingers.set(event.pointerId, event);
      down = fingers.size === 1 ? event : null;
    };
    svg.onpointermove = (event) => {
      const before = fingers.get(event.pointerId);
      if (!before || (down && apart(down, event) < TAP_PX)) return;
      down = null;
      fingers.set(event.pointerId, event);
      const other = [...fingers.values()].find((finger) => finger !== event);
      if (other) this.zoom(apart(event, other) / (apart(before, other) || 1), this.pointAt(other));
      else pan(event.clientX - before.clientX, event.clientY - before.clientY);
    };
    svg.onpointerup = svg.onpointercancel = (event) => {
      if (fingers.delete(event.pointerId) && down && event.type === "pointerup") tap(this.pointAt(down));
      down = null;
    };
    svg.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoom(Math.exp(-Math.max(Math.min(event.deltaY, 100), -100) / 300), this.pointAt(event));
    }, { passive: false });
    svg.onkeydown = (event) => {
      const step = KEY_STEP_PX * (event.shiftKey ? 5 : 1);
      const action = {
        ArrowLeft: () => pan(step, 0), ArrowRight: () => pan(-step, 0), ArrowUp: () => pan(0, step), ArrowDown: () => pan(0, -step),
        "+": () => this.zoom(2), "=": () => this.zoom(2), "-": () => this.zoom(0.5), Enter: () => tap(this.centre),
      }[event.key];
      if (action && !event.ctrlKey && !event.metaKey) {
        event.preventDefault();
        action();
      }
    };
  }
}
