// Plays each visualization's frame strips. Playback starts only when its button is pressed.
for (const visualization of document.querySelectorAll(".visualization")) {
  const button = visualization.querySelector("button");
  const slider = visualization.querySelector("input");
  const { first, step, rate } = visualization.dataset;
  let timer = null;

  const showFrame = () => {
    for (const strip of visualization.querySelectorAll(".loop svg svg")) {
      strip.setAttribute("viewBox", `0 ${slider.value} 1 1`);
    }
    visualization.querySelector("output").value = `frame ${Number(first) + step * slider.value}`;
  };
  const advanceFrame = () => {
    slider.value = (slider.valueAsNumber + 1) % (Number(slider.max) + 1);
    showFrame();
  };
  const setPlaying = (playing) => {
    clearInterval(timer);
    timer = playing ? setInterval(advanceFrame, (1000 * step) / rate) : null;
    button.textContent = playing ? "Pause" : "Play";
  };

  button.addEventListener("click", () => setPlaying(timer === null));
  slider.addEventListener("input", () => {
    setPlaying(false);
    showFrame();
  });
  document.addEventListener("keydown", (event) => event.key === "Escape" && setPlaying(false));
}
