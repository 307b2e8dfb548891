// Keeps each rollout's trace in step with its video, and plays the videos that are in view.

// A browser may refuse to play unasked; the button then still works.
const play = (video) => video.play().catch(() => {});

const inView = new IntersectionObserver((entries) => {
  for (const { target: video, isIntersecting } of entries) {
    if (!isIntersecting) video.pause();
    else if (!matchMedia("(prefers-reduced-motion: reduce)").matches) play(video);
  }
});

for (const film of document.querySelectorAll(".film")) {
  const [video, button, slider, counter] = ["video", "button", "input", ".step"].map((part) => film.querySelector(part));
  const steps = Number(slider.max);
  const secondsPerStep = Number(film.dataset.secondsPerStep);
  const noted = JSON.parse(film.dataset.noted);
  const values = [...film.querySelectorAll("[data-texts]")].map((cell) => [cell, JSON.parse(cell.dataset.texts)]);
  const strips = [...film.querySelectorAll(".strip")].map((strip) => [...strip.querySelectorAll("img")]);

  const show = (step) => {
    const note = noted.findLastIndex((from) => from <= step);
    film.style.setProperty("--played", `${(100 * step) / steps}%`);
    slider.value = counter.textContent = step;
    for (const [cell, texts] of values) cell.textContent = texts[note] ?? "";
    for (const pictures of strips) {
      const newest = pictures.findLast((picture) => Number(picture.dataset.from) <= step);
      for (const picture of pictures) picture.hidden = picture !== newest;
    }
  };
  const follow = (_, frame) => {
    // While paused, the slider leads: it can stand between two of the video's frames.
    if (!video.paused) show(Math.min(Math.round(frame.mediaTime / secondsPerStep), steps));
    video.requestVideoFrameCallback(follow);
  };

  video.controls = false; // The browser's own would hide half of so small a picture.
  video.onclick = button.onclick = () => (video.paused ? play(video) : video.pause());
  video.onplay = video.onpause = () => (button.textContent = video.paused ? "play" : "pause");
  slider.onpointerdown = () => video.pause();
  slider.oninput = () => {
    video.pause();
    video.currentTime = (slider.valueAsNumber + 0.5) * secondsPerStep;
    show(slider.valueAsNumber);
  };
  video.requestVideoFrameCallback(follow);
  inView.observe(video);
}
