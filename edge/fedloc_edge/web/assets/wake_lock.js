// Keeps the screen on during a survey, where the browser permits it.
let lockRequest = null;

/** Call it repeatedly: the browser releases the lock whenever the page is hidden. */
export function setWakeLock(isNeeded) {
  if (isNeeded && !document.hidden) {
    lockRequest ??= navigator.wakeLock?.request("screen").catch(() => null);
  } else {
    lockRequest?.then((lock) => lock?.release());
    lockRequest = null;
  }
}

document.addEventListener("visibilitychange", () => setWakeLock(false));
