// Talking to the server. Addresses are relative, so the page also works under a proxy's prefix.

const token = new URLSearchParams(location.search).get("token") ?? "";

export const $ = (selector) => document.querySelector(selector);

export function address(path, values = {}) {
  const given = Object.entries({ token, ...values }).filter(([, value]) => value != null);
  return `${path}?${new URLSearchParams(given)}`;
}

export async function ask(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The server does not answer. Is `crossreel serve` still running?");
  });
  const body = await response.json().catch(() => ({}));
  if (response.status === 413) throw new Error("The query is too large.");
  if (!response.ok) throw new Error(body.error ?? response.statusText);
  return body;
}

export function clock(seconds) {
  const whole = Math.floor(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const two = (number) => String(number).padStart(2, "0");
  return `${hours ? `${hours}:${two(minutes)}` : minutes}:${two(whole % 60)}`;
}

export function tell(element, text) {
  element.textContent = text;
  element.hidden = !text;
}
