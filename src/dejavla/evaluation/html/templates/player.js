// Keeps each rollout's trace in step with its video, and plays the videos that are in view.

const calm = matchMedia("(prefers-reduced-motion: reduce)").matches;

const inView = new IntersectionObserver((entries) => {
  for (const { target: video, isIntersecting } of entries) {
    if (!isIntersecting) video.pause();
    else if (calm) video.preload = "auto";
    else video.play().catch(() => {}); // A browser may forbid autoplay; the controls remain.
  }
});

for (const film of document.querySelectorAll(".film")) {
  const video = film.querySelector("video");
  const steps = Number(film.dataset.steps);
  const secondsPerStep = Number(film.dataset.secondsPerStep);
  const noted = JSON.parse(film.dataset.noted);
  const values = [...film.querySelectorAll("[data-texts]")].map((cell) => [cell, JSON.parse(cell.dataset.texts)]);

  const show = (seconds) => {
    const step = Math.min(Math.round(seconds / secondsPerStep), steps);
    const note = noted.findLastIndex((from) => from <= step);
    film.style.setProperty("--played", `${(100 * step) / steps}%`);
    film.querySelector(".step").textContent = step;
    for (const [cell, texts] of values) cell.textContent = texts[note] ?? "";
  };
  const follow = (_, frame) => {
    show(frame.mediaTime);
    video.requestVideoFrameCallback(follow);
  };

  for (const spark of film.querySelectorAll(".spark")) {
    spark.addEventListener("click", (click) => {
      const { left, width } = spark.getBoundingClientRect();
      video.pause();
      video.currentTime = ((click.clientX - left) / width) * steps * secondsPerStep;
    });
  }
  video.requestVideoFrameCallback(follow);
  inView.observe(video);
}
