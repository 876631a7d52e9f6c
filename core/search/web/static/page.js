// The search box and its results. The address holds the query and what is playing, so Back,
// reloading and copied links all work.

import { $, address, ask, clock, tell } from "./api.js";
import * as viewer from "./viewer.js";

const PAGE = 24, MOST = 1000, LONGEST_KEPT_QUERY = 2000;
const SOURCES = { picture: "seen", speech: "said", text: "text" };

let asked = {}; // q; or like and at; or upload, which numbers one of `uploads`
let playing = null;
let top = PAGE, latest = 0;
const uploads = new Map(), shown = new Map();

const keyOf = (hit) => [hit.id, hit.start, hit.end].join();
const linkTo = (hit) => address("", { ...asked, file: hit?.id, start: hit?.start, end: hit?.end });

function search(query) {
  asked = query;
  play(null, { keepAddress: true });
  if ((query.q ?? "").length <= LONGEST_KEPT_QUERY) history.pushState(null, "", linkTo(null));
  return startResults();
}

function followAddress() {
  const values = Object.fromEntries(new URLSearchParams(location.search));
  const { q, like, at, upload, file, start, end } = values;
  asked = { q, like, at, upload: uploads.has(upload) ? upload : undefined };
  play(file ? { id: file, start: start && +start, end: end && +end } : null, { keepAddress: true });
  return startResults();
}

function startResults() {
  const picture = asked.like ? address(`thumbnail/${asked.like}`, { at: asked.at }) : uploads.get(asked.upload)?.url;
  $("#query").value = asked.q ?? "";
  $("#asked-picture").hidden = !picture;
  if (picture) $("#asked-picture").src = picture;
  document.title = asked.q ? `${asked.q.slice(0, 80)} · crossreel` : "crossreel";
  top = PAGE;
  return fetchResults({ fresh: true, isEmpty: !picture && !asked.q });
}

async function fetchResults({ fresh, isEmpty }) {
  const own = ++latest, body = new FormData();
  for (const [name, value] of Object.entries({ ...asked, top })) if (value != null) body.set(name, value);
  if (asked.upload) body.set("picture", uploads.get(asked.upload).file);
  $("main").ariaBusy = "true";
  let answer = { hits: [], notes: [] }, problem = "";
  try {
    if (!isEmpty) answer = await ask(address("page/search"), { method: "POST", body });
  } catch (error) {
    problem = error.message;
  }
  if (own !== latest) return;
  if (fresh) {
    shown.clear();
    for (const list of [$("#strong"), $("#weak")]) list.replaceChildren();
    if (!playing) scrollTo(0, 0);
  }
  const cards = answer.hits.filter(isNew).map(addCard);
  const nothing = isEmpty || problem || shown.size ? [] : ["Nothing was found."];
  tell($("#problem"), problem);
  tell($("#notes"), [...nothing, ...answer.notes].join("\n"));
  const heading = $("#strong").children.length ? "Weaker matches" : "No likely match. These come closest.";
  tell($("#weak-heading"), $("#weak").children.length ? heading : "");
  $("#welcome").hidden = !isEmpty || playing !== null;
  $("#more").hidden = answer.hits.length < top || top >= MOST;
  $("main").ariaBusy = "false";
  markPlaying();
  if (!fresh) cards[0]?.focus();
}

// A longer list comes from a longer shortlist, so it may hold a shown moment with other ends.
function isNew(hit) {
  const repeats = (old) =>
    old.id === hit.id && old.source === hit.source && (hit.start == null
      ? old.text === hit.text
      : Math.min(old.end, hit.end) - Math.max(old.start, hit.start) >= Math.min(old.end - old.start, hit.end - hit.start) / 2);
  return ![...shown.values()].some(repeats);
}

function addCard(hit) {
  const item = $("#hit").content.firstElementChild.cloneNode(true), card = item.firstElementChild;
  const part = (name) => card.querySelector(name), isVideo = hit.start != null;
  part(".name").textContent = hit.name;
  part(".words").textContent = hit.text ?? "";
  part(".why").textContent = [`${Math.round(100 * hit.match)}% match`, SOURCES[hit.source], ...hit.concepts].join(" · ");
  if (hit.source === "text") part(".frame").remove();
  else {
    part("img").src = address(`thumbnail/${hit.id}`, { at: isVideo ? (hit.start + hit.end) / 2 : null });
    part("img").onerror = () => explainBrokenPicture(part("img").src);
    part(".time").textContent = isVideo ? `${clock(hit.start)}–${clock(hit.end)}` : "";
    card.href = linkTo(hit);
    card.onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      play(hit);
    };
  }
  $(hit.weak ? "#weak" : "#strong").append(item);
  shown.set(card, hit);
  return card;
}

function explainBrokenPicture(url) {
  if ($("#problem").hidden) ask(url).catch((error) => tell($("#problem"), error.message));
}

function play(hit, { keepAddress } = {}) {
  playing = hit;
  if (hit) viewer.show(hit);
  else viewer.close();
  if (!keepAddress) history.replaceState(null, "", linkTo(hit));
  markPlaying();
}

function markPlaying() {
  for (const [card, hit] of shown) card.ariaCurrent = playing && keyOf(hit) === keyOf(playing) ? "true" : null;
}

function closeViewer() {
  const card = $(".hit[aria-current]");
  play(null);
  card?.focus();
}

function searchByFile(file) {
  const upload = String(Date.now());
  uploads.set(upload, { file, url: URL.createObjectURL(file) });
  search({ upload });
}

async function copyLink() {
  const note = $("#viewer-note");
  try {
    await navigator.clipboard.writeText(location.href);
    tell(note, "Copied. Whoever has this link can search the whole library.");
  } catch { // browsers give the clipboard only to HTTPS and to localhost
    tell(note, location.href);
    getSelection().selectAllChildren(note);
  }
}

function moveFocus(key) {
  const cards = [...document.querySelectorAll(".hit")], at = cards.indexOf(document.activeElement);
  if (at < 0) return cards[0]?.focus();
  const step = key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1;
  const onward = step > 0 ? cards.slice(at + 1) : cards.slice(0, at).reverse();
  const inColumn = key === "ArrowUp" || key === "ArrowDown";
  const next = onward.find((card) => !inColumn || card.offsetLeft === cards[at].offsetLeft);
  (next ?? (step < 0 ? $("#query") : onward.at(-1)))?.focus();
}

function actionFor({ key, target }) {
  if (key === "Escape" && viewer.isOpen()) return closeViewer;
  if (target === $("#query")) return key === "ArrowDown" && (() => moveFocus(key));
  if (key === "/") return () => $("#query").select();
  if (key.startsWith("Arrow")) return target.matches(".hit") && (() => moveFocus(key));
  return viewer.isOpen() && {
    j: () => viewer.seek(viewer.position() - 10),
    k: viewer.pauseOrPlay,
    l: () => viewer.seek(viewer.position() + 10),
  }[key.toLowerCase()];
}

document.onkeydown = (event) => {
  const action = !(event.ctrlKey || event.metaKey || event.altKey) && actionFor(event);
  if (!action) return;
  event.preventDefault();
  action();
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = document.onpaste = (event) => {
  const [file] = (event.dataTransfer ?? event.clipboardData).files;
  if (!file) return;
  event.preventDefault();
  searchByFile(file);
};
$("#search").onsubmit = (event) => {
  event.preventDefault();
  search({ q: $("#query").value.trim() || undefined });
};
$("#choose").onclick = () => $("#upload").click();
$("#upload").onchange = ({ target }) => {
  searchByFile(target.files[0]);
  target.value = "";
};
$("#more").onclick = () => {
  top = Math.min(top + PAGE, MOST);
  fetchResults({ fresh: false });
};
$("#similar").onclick = () => search({ like: playing.id, at: playing.start == null ? null : viewer.position().toFixed(2) });
$("#copy").onclick = copyLink;
$("#close").onclick = closeViewer;
onpopstate = followAddress;
followAddress();
