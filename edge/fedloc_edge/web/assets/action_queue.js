// The actions on a walk that the device has not acknowledged. They are stored, so that they survive
// a reload, and are sent in order. The device ignores an id that it has already applied.
import { api } from "./shared/common.js";

const STORAGE_KEY = "walkActions";
const REQUEST_TIMEOUT_S = 5;
const REJECTION_STATUSES = [400, 409];

export class ActionQueue {
  /** Whether the last attempt to send failed. */
  isDelayed = false;
  #isSending = false;
  #onSettled;

  /** `onSettled({ response, rejection })` runs when an action has left the queue. One of the two is set. */
  constructor(onSettled) {
    this.#onSettled = onSettled;
  }

  get actions() {
    return JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? [];
  }

  addAction(path, body) {
    this.#saveActions([...this.actions, { path, body: { id: crypto.randomUUID(), ...body } }]);
    this.sendActions();
  }

  /** Sends until the queue is empty or a request fails. Call it again to retry. */
  async sendActions() {
    if (this.#isSending) return;
    this.#isSending = true;
    try {
      while (this.actions.length) {
        const [action] = this.actions;
        const result = await sendAction(action);
        this.isDelayed = result === null;
        if (this.isDelayed) return;
        this.#saveActions(this.actions.filter(({ body }) => body.id !== action.body.id));
        this.#onSettled(result);
      }
    } finally {
      this.#isSending = false;
    }
  }

  #saveActions(actions) {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(actions));
  }
}

/** Returns null if the action must be retried. */
async function sendAction({ path, body }) {
  try {
    return { response: await api(path, body, { timeoutS: REQUEST_TIMEOUT_S }) };
  } catch (error) {
    return REJECTION_STATUSES.includes(error.status) ? { rejection: error.message } : null;
  }
}

/** Returns the walk as it will be once the device has applied `actions` to `recording`, or null. */
export function predictWalk(recording, actions) {
  let walk = recording?.waypoints.length ? { ...recording, waypoints: [...recording.waypoints] } : null;
  for (const { path, body } of actions) {
    if (path === "waypoint" && body.id === body.walk_id) walk ??= { building: body.building, floor: body.floor, taken: 0, waypoints: [] };
    if (!walk) continue;
    const point = [body.x, body.y];
    const isLastWaypoint = walk.waypoints.at(-1)?.id === body.waypoint_id;
    if (path === "waypoint" && !walk.waypoints.some(({ id }) => id === body.id)) {
      walk.waypoints.push({ id: body.id, point });
      walk.isFinishing = walk.needs_end_tap;
    } else if (path === "move" && isLastWaypoint) {
      walk.waypoints.splice(-1, 1, { id: body.waypoint_id, point });
    } else if (path === "undo" && isLastWaypoint) {
      walk.waypoints.pop();
      if (!walk.waypoints.length) walk = null;
    } else if (path === "finish") {
      walk.isFinishing = true;
    }
  }
  return walk;
}
