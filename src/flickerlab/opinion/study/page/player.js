// Renders one video to the canvas. A pair is encoded as two halves of one file, so its sides stay synchronised.
const GAP_PIXELS = 16, LOOP_DELAY_MILLISECONDS = 600;
const video = document.querySelector("video"), canvas = document.querySelector("canvas");
const context = canvas.getContext("2d");
let playback = null, frameCallbackId, restartTimerId;

// `callbacks` has onEnded({scale, drawn}), called after each complete loop; onLayout(scale, stacked); and onError().
export function playVideo(blob, trial, sideCount, callbacks) {
  stopVideo();
  playback = {...trial, sideCount, callbacks, renderedFrames: 0};
  updateLayout();
  video.src = URL.createObjectURL(blob);
  frameCallbackId = video.requestVideoFrameCallback(drawFrame);
  startLoop();
}

export function stopVideo() {
  playback = null;
  clearTimeout(restartTimerId);
  if (frameCallbackId) video.cancelVideoFrameCallback(frameCallbackId);
  URL.revokeObjectURL(video.src);
  video.removeAttribute("src");
  video.load();
  clearCanvas();
}

function startLoop() {
  playback.renderedFrames = 0;
  playback.minScale = playback.scale;
  video.play().catch(error => error.name === "AbortError" || playback?.callbacks.onError());
}

function clearCanvas() {
  context.clearRect(0, 0, canvas.width, canvas.height);
}

function drawFrame() {
  const {width, height, sideCount, swapped, stacked} = playback;
  for (let side = 0; side < sideCount && !video.ended; side++) {
    const [x, y] = stacked ? [0, side * (height + GAP_PIXELS)] : [side * (width + GAP_PIXELS), 0];
    context.drawImage(video, (swapped ? 1 - side : side) * width, 0, width, height, x, y, width, height);
  }
  playback.renderedFrames++;
  frameCallbackId = video.requestVideoFrameCallback(drawFrame);
}

// Sizes are in device pixels, so that neither browser zoom nor a high-DPI display resamples the frame.
function updateLayout() {
  if (!playback) return;
  const {width, height, sideCount} = playback, ratio = devicePixelRatio;
  const bounds = canvas.parentElement.getBoundingClientRect();
  const maxWidth = bounds.width * ratio, maxHeight = bounds.height * ratio;
  const sizes = [
    [sideCount * (width + GAP_PIXELS) - GAP_PIXELS, height],
    [width, sideCount * (height + GAP_PIXELS) - GAP_PIXELS],
  ];
  const [horizontalScale, verticalScale] = sizes.map(([w, h]) => Math.min(1, maxWidth / w, maxHeight / h));
  playback.stacked = verticalScale > horizontalScale;
  const scale = playback.scale = Math.max(horizontalScale, verticalScale), [w, h] = sizes[+playback.stacked];
  playback.minScale = Math.min(playback.minScale ?? 1, scale);
  if (canvas.width !== w || canvas.height !== h) [canvas.width, canvas.height] = [w, h];
  const box = {width: w * scale, height: h * scale, left: (maxWidth - w * scale) / 2, top: (maxHeight - h * scale) / 2};
  for (const [name, pixels] of Object.entries(box)) canvas.style[name] = `${Math.round(pixels) / ratio}px`;
  canvas.style.imageRendering = scale === 1 ? "pixelated" : "auto";
  playback.callbacks.onLayout(scale, playback.stacked);
}

// Display the grey background between loops, because a jump from the last frame to the first would resemble flicker.
video.addEventListener("ended", () => {
  if (!playback) return;
  clearCanvas();
  restartTimerId = setTimeout(startLoop, LOOP_DELAY_MILLISECONDS);
  const {renderedFrames, frames, minScale, callbacks} = playback;
  if (renderedFrames) callbacks.onEnded({scale: minScale, drawn: Math.min(1, renderedFrames / frames)});
});
video.addEventListener("error", () => playback?.callbacks.onError());
new ResizeObserver(updateLayout).observe(canvas.parentElement);
addEventListener("resize", updateLayout);
