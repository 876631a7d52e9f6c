// Plays one moment, or shows one photo.

import { $, address, ask, clock, tell } from "./api.js";

const STAND_IN_SECONDS = 20, FILMSTRIP_FRAMES = 7, LONGEST_CLIP_SECONDS = 600;
const video = $("video");

// What is open. While a video is being converted, clips of it stand in, and `clipStart` is where
// the loaded one starts.
let open = null;

export const isOpen = () => open !== null;
export const position = () => (open.clipStart ?? 0) + video.currentTime;

export function close() {
  open = null;
  $("#viewer").hidden = true;
  video.removeAttribute("src");
  video.load();
}

export async function show(hit) {
  close();
  const own = (open = { ...hit, clipStart: null });
  const isVideo = hit.start != null;
  $("#viewer").hidden = false;
  for (const part of [video, $("#around"), $("#replay")]) part.hidden = !isVideo;
  $("#photo").hidden = true;
  $("#playing").textContent = hit.name ?? "";
  $("#when").textContent = isVideo ? `${clock(hit.start)} to ${clock(hit.end)}` : "";
  $("#words").textContent = hit.text ? `“${hit.text}”` : "";
  $("#filmstrip").replaceChildren();
  $("#save").textContent = isVideo ? "Save clip" : "Save photo";
  const end = Math.min(hit.end, hit.start + LONGEST_CLIP_SECONDS - 1);
  $("#save").href = isVideo
    ? address(`clip/${hit.id}`, { start: hit.start, end, save: 1 })
    : address(`file/${hit.id}`);
  tell($("#viewer-note"), "");
  $("#viewer").scrollIntoView({ block: "nearest" });
  await load(own, hit.start);
}

async function load(own, at) {
  try {
    while (open === own) {
      const file = await ask(address(`page/open/${own.id}`, { convert: own.convert }));
      if (open !== own) return;
      $("#playing").textContent = $("#photo").alt = file.name;
      if (file.picture) {
        Object.assign($("#photo"), { src: address(file.picture), hidden: false });
        return;
      }
      if (own.duration == null) drawSurroundings(Object.assign(own, { duration: file.duration }));
      if (file.source) {
        const hadStandIn = own.clipStart != null && video.readyState > 0;
        const [from, plays] = hadStandIn ? [position(), !video.paused] : [own.clipStart ?? at, true];
        own.clipStart = null;
        tell($("#viewer-note"), "");
        return play(address(file.source), from, plays);
      }
      tell($("#viewer-note"), "Converting the whole video. Until then, it plays in short parts.");
      if (own.clipStart == null) playStandIn(at);
    }
  } catch (error) {
    if (open === own) fail(error.message);
  }
}

function fail(message) {
  video.hidden = $("#around").hidden = true;
  tell($("#viewer-note"), message);
}

function play(source, at, plays) {
  video.autoplay = plays;
  video.src = `${source}#t=${at}`;
}

function playStandIn(start) {
  open.clipStart = start;
  play(address(`clip/${open.id}`, { start, end: start + STAND_IN_SECONDS }), 0, true);
}

export function seek(seconds) {
  if (open?.duration == null) return;
  const at = Math.max(0, Math.min(seconds, open.duration - 0.1));
  if (open.clipStart != null) playStandIn(at);
  else video.currentTime = at;
}

export const pauseOrPlay = () => (video.paused ? video.play().catch(() => {}) : video.pause());

function drawSurroundings({ id, start, end, duration }) {
  $("#moment").style.left = `${(100 * start) / duration}%`;
  $("#moment").style.width = `${(100 * (Math.min(end, duration) - start)) / duration}%`;
  const span = Math.min(duration, Math.max(3 * (end - start), 30));
  const first = Math.max(0, Math.min((start + end - span) / 2, duration - span));
  for (let slot = 0; slot < FILMSTRIP_FRAMES; slot++) {
    const at = +(first + (span * (slot + 0.5)) / FILMSTRIP_FRAMES).toFixed(1);
    const frame = document.createElement("button");
    frame.append(Object.assign(new Image(), { src: address(`thumbnail/${id}`, { at }), alt: "" }), clock(at));
    frame.classList.toggle("inside", start <= at && at <= end);
    frame.onclick = () => seek(at);
    $("#filmstrip").append(frame);
  }
}

// Browsers differ in what they play. A file that fails is copied into an MP4, and if that fails too,
// as open groups of pictures do in Chromium after a seek, it is encoded anew.
function convertInstead() {
  const source = video.getAttribute("src");
  if (!open || !source) return;
  if (!/^(file|converted\/copied)\//.test(source)) return fail("This browser cannot play the video.");
  open.convert = source.startsWith("file") ? "copied" : "encoded";
  load(open, video.currentTime ? position() : open.start);
}

video.onerror = convertInstead;
video.onloadedmetadata = () => video.videoWidth || convertInstead();
video.ontimeupdate = () => {
  if (open?.duration) $("#playhead").style.left = `${(100 * position()) / open.duration}%`;
};
video.onended = () => {
  if (open.clipStart != null && position() < open.duration - 1) playStandIn(position());
};
$("#timeline").onclick = ({ clientX }) => {
  const { left, width } = $("#timeline").getBoundingClientRect();
  seek((open.duration * (clientX - left)) / width);
};
$("#replay").onclick = () => {
  seek(open.start);
  if (video.paused) pauseOrPlay();
};
