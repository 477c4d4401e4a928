// Estimates the device's monotonic clock, so that a tap keeps its time however late it is sent.
// The phone's wall clock is used only for intervals that performance.now() cannot measure: while
// the page is hidden (the phone may be suspended), and across a reload.
const STORAGE_KEY = "deviceClock";
const MAX_ROUND_TRIP_S = 1;

let suspendedMs = 0;
let hiddenAt = null;

function trackSuspension() {
  const now = { wallMs: Date.now(), monotonicMs: performance.now() };
  if (hiddenAt) suspendedMs += Math.max(now.wallMs - hiddenAt.wallMs - (now.monotonicMs - hiddenAt.monotonicMs), 0);
  hiddenAt = document.hidden ? now : null;
}

trackSuspension();
document.addEventListener("visibilitychange", trackSuspension);

/** Returns seconds on a monotonic clock that includes the time during which the phone was suspended. */
export function getPhoneTimeS() {
  trackSuspension();
  return (performance.now() + suspendedMs) / 1000;
}

export class DeviceClock {
  /** The device's time is the phone's plus `offsetS`. */
  #mapping = null;
  #onReboot;

  /** `onReboot({ previous, current })` receives one moment on the old clock and on the new one. */
  constructor(onReboot) {
    this.#onReboot = onReboot;
    const stored = JSON.parse(localStorage.getItem(STORAGE_KEY));
    if (stored) {
      const timeS = stored.timeS + (Date.now() - stored.wallMs) / 1000;
      this.#mapping = { clockId: stored.clockId, offsetS: timeS - getPhoneTimeS(), roundTripS: Infinity };
    }
  }

  getTimestamp(phoneTimeS = getPhoneTimeS()) {
    return { clock_id: this.#mapping.clockId, time_s: phoneTimeS + this.#mapping.offsetS };
  }

  /** `timestamp` is the device's answer to a request that was sent at the phone time `sentS`. */
  synchronize(timestamp, sentS) {
    const receivedS = getPhoneTimeS();
    const roundTripS = receivedS - sentS;
    const hasRebooted = this.#mapping !== null && this.#mapping.clockId !== timestamp.clock_id;
    const previous = hasRebooted && this.getTimestamp(receivedS);
    if (!this.#mapping || hasRebooted || roundTripS <= Math.max(MAX_ROUND_TRIP_S, this.#mapping.roundTripS)) {
      this.#mapping = { clockId: timestamp.clock_id, offsetS: timestamp.time_s - (sentS + receivedS) / 2, roundTripS };
    }
    const current = this.getTimestamp(receivedS);
    if (hasRebooted) this.#onReboot({ previous, current });
    localStorage.setItem(STORAGE_KEY, JSON.stringify({ clockId: current.clock_id, timeS: current.time_s, wallMs: Date.now() }));
  }
}
