// Requests, messages and elements. Names from users reach a page only as text, never as markup.
export const $ = (id) => document.getElementById(id);
export const same = (a, b) => String(a ?? "").toLowerCase() === String(b ?? "").toLowerCase();
export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child !== null && child !== false && child !== ""));
  return made;
}

export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text; // or a screen reader says it again
}

export function ago(seconds) {
  if (seconds === null) return "never";
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.max(Math.round(seconds / size), 0)} ${unit} ago`;
}

export async function api(path, body, { method = body ? "POST" : "GET", timeoutS = 10 } = {}) {
  const headers = { "Content-Type": "application/json" };
  let reply, text;
  try {
    reply = await fetch(`api/${path}`, { method, headers, body: JSON.stringify(body), signal: AbortSignal.timeout(1000 * timeoutS) });
    text = await reply.text();
  } catch {
    throw new Error("There is no answer. What is shown may be old.");
  }
  if (reply.status === 403 && text.startsWith("Open")) text = `This link is no longer valid. ${text}`;
  if (!reply.ok) throw Object.assign(new Error(text), { status: reply.status });
  return JSON.parse(text);
}

let passing = null, standing = "";
function showMessage() {
  setText($("message"), passing?.text ?? standing);
  $("message").classList.toggle("bad", passing ? passing.bad : true);
}

/** A message that goes by itself. */
export function say(text, bad = false) {
  const mine = (passing = { text, bad });
  showMessage();
  setTimeout(() => { if (passing === mine) { passing = null; showMessage(); } }, 3000 + 30 * text.length);
}

/** A trouble that shows for as long as it lasts. A new one replaces any passing message. */
export function trouble(text) {
  if (text && text !== standing) passing = null;
  standing = text;
  showMessage();
}

/** Calls `refresh` for ever, also after it has failed. It returns the trouble to show, if any. */
export async function poll(refresh, everyS) {
  history.replaceState(null, "", location.pathname + location.hash); // the token now lives in a cookie
  for (;;) {
    trouble((await refresh().catch((error) => error.message)) || "");
    await new Promise((done) => setTimeout(done, 1000 * everyS));
  }
}

/** An event handler that shows what went wrong. */
export const attempt = (action) => async (event) => {
  event?.preventDefault?.();
  try {
    await action(event);
  } catch (error) {
    say(error.message, true);
  }
};
